"""Has every Python below this one watched, as far as it can be made to."""

import contextlib
import functools
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import pytest

from ..early.import_hooks import when_imported
from ..protocol import watched
from ..watching.reaching import SITE, invite, path_with_the_site

_PYTHONS = re.compile(r"(python[\d.]*t?|torchrun|accelerate|deepspeed)(\.exe)?", re.IGNORECASE)
_FLAGS = re.compile(r"-[bBdiOPqRsuv]*([ISE])[a-zA-Z]*")
_REACH = pytest.StashKey["Reach"]()


class Reach:
    """Owns the folder of the traces, and the variables that lead processes to it."""

    def __init__(self, config: pytest.Config) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="c10d-watch-"))
        self.on_unreachable: Callable[[str], None] = lambda why: None
        invite(self.folder, ())
        changes = pytest.MonkeyPatch()
        changes.setenv(watched.VARIABLE, str(self.folder))
        changes.setenv("PYTHONPATH", path_with_the_site(os.environ))
        changes.setattr(subprocess.Popen, "__init__", self._minding(subprocess.Popen.__init__))
        # For its forks.
        when_imported("torch.distributed", self._follow)
        config.add_cleanup(changes.undo)
        config.add_cleanup(functools.partial(shutil.rmtree, self.folder, ignore_errors=True))

    def _follow(self, _: object) -> None:
        from ..tracing.watched import follow

        follow(str(self.folder))

    def _minding(self, start: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(start)

        @functools.wraps(start)
        def minded(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            # Whatever is wrong with the arguments is for Popen to say.
            with contextlib.suppress(TypeError, ValueError):
                given = signature.bind(*args, **kwargs).arguments
                env = os.environ if given.get("env") is None else given["env"]
                if not caller.startswith("pytest_c10d.") and self._can_reach(given["args"], env):
                    # Tests often set the path for the script that they start.
                    is_lost = SITE not in env.get("PYTHONPATH", "")
                    if is_lost and len(args) <= list(signature.parameters).index("env"):
                        kwargs["env"] = {**env, "PYTHONPATH": path_with_the_site(env)}
            start(*args, **kwargs)

        return minded

    def _can_reach(self, command: Any, env: Mapping[str, str]) -> bool:
        is_one_text = isinstance(command, (str, bytes, os.PathLike))
        words = (
            shlex.split(os.fsdecode(command)) if is_one_text else list(map(os.fsdecode, command))
        )
        if why := obstacle(words, has_variable=watched.VARIABLE in env):
            self.on_unreachable(why)
        return watched.VARIABLE in env and not why


def of(config: pytest.Config) -> Reach:
    if _REACH not in config.stash:
        config.stash[_REACH] = Reach(config)
    return config.stash[_REACH]


def obstacle(words: Collection[str], *, has_variable: bool) -> str | None:
    """Why the Python that a command starts will not be reached. None if it will, or is none."""
    rest = iter(words)
    if not any(_PYTHONS.fullmatch(os.path.basename(word)) for word in rest):
        return None
    for word in rest:
        if flag := _FLAGS.fullmatch(word):
            return f"it started Python with -{flag[1]}, which cannot be reached"
        if word in ("-X", "-W"):
            next(rest, None)
        elif not word.startswith("-") or word in ("-c", "-m"):
            break
    cleared = "it started Python with a cleared environment, which cannot be reached"
    return None if has_variable else cleared
