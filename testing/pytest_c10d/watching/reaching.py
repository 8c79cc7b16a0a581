"""Prepares the variables and the folder through which a new interpreter comes to be watched."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from ..protocol import watched
from ..protocol.rules import Rule

SITE = str(Path(__file__).with_name("site"))


def path_with_the_site(env: Mapping[str, str]) -> str:
    """Returns the PYTHONPATH with which Python runs `site/sitecustomize.py` as it starts."""
    others = (one for one in env.get("PYTHONPATH", "").split(os.pathsep) if one != SITE)
    return os.pathsep.join(filter(None, [SITE, os.pathsep.join(others)]))


def invite(folder: Path, rules: Collection[Rule]) -> None:
    """Prepares `folder` for the traces of the processes whose `watched.VARIABLE` names it."""
    folder.mkdir(exist_ok=True)
    (folder / watched.SETTINGS).write_text(json.dumps(watched.Settings(os.getpid(), sorted(rules))))
