"""What all adopted tests share: ranks with no conftest, plugins or filters, and a tally."""

import os
import sys
from collections.abc import Collection

import pytest

from ..backends.backend import Backend
from ..protocol.alone import ALONE, Alone

NO_BACKEND = Backend("adopted", backend="gloo")
"""The test makes its own groups."""
FATE = pytest.StashKey[str]()
"""On an item: empty if it was adopted, and otherwise why it was not."""
_KEPT_OPTIONS = ("tbstyle", "showlocals", "fulltrace", "verbose", "importmode", "assertmode")


def variable(config: pytest.Config, files: Collection[str], *, diagnose: bool) -> dict[str, str]:
    """For ranks that collect only these files, with the path and environment as they are now."""
    root = str(config.rootpath)
    args = ["-p", "pytest_c10d.plugin", "-p", "no:cacheprovider", "--noconftest"]
    args += ["-c", os.devnull, f"--rootdir={root}", f"--c10d-diagnose={diagnose}"]
    options = {name: config.getoption(name) for name in _KEPT_OPTIONS}
    if config.pluginmanager.has_plugin("_cov"):
        sources = config.getoption("cov_source")
        args += ["-p", "pytest_cov.plugin", f"--cov-config={config.getoption('cov_config')}"]
        args += ["--cov-branch"] if config.getoption("cov_branch") else []
        args += [f"--cov={one}" for one in sources if one is not True] or ["--cov"]
    args += ["-o", "python_files=*.py", "--", *files] if files else ["--ignore-glob=*", "--", root]
    path = [os.path.abspath(entry) for entry in sys.path]
    return {ALONE: Alone(args, options, path, dict(os.environ)).dumps()}


def changes(before: dict[str, str]) -> tuple[dict[str, str], set[str]]:
    """The variables that have been set since, and those that have been removed."""
    changed = {name: text for name, text in os.environ.items() if before.get(name) != text}
    changed.pop("PYTEST_CURRENT_TEST", None)
    return changed, set(before) - set(os.environ)
