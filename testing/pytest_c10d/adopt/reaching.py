"""Makes the Python processes that a test starts write traces, wherever that is possible.

A process is "reached" if it loads this package's `sitecustomize` as it starts, or is forked from a
process that is traced.
"""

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
    """The folder for the traces, and the environment variables that lead new processes to it."""

    def __init__(self, config: pytest.Config) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="c10d-watch-"))
        self.on_unreachable: Callable[[str], None] = lambda why: None
        invite(self.folder, ())
        changes = pytest.MonkeyPatch()
        changes.setenv(watched.VARIABLE, str(self.folder))
        changes.setenv("PYTHONPATH", path_with_the_site(os.environ))
        changes.setattr(subprocess.Popen, "__init__", self._minding(subprocess.Popen.__init__))
        # A fork of this process runs no `sitecustomize`, so it has to inherit the tracing.
        when_imported("torch.distributed", self._follow)
        config.add_cleanup(changes.undo)
        config.add_cleanup(functools.partial(shutil.rmtree, self.folder, ignore_errors=True))

    def _follow(self, _: object) -> None:
        from ..tracing.watched import follow

        follow(str(self.folder))

    def _minding(self, start: Callable[..., None]) -> Callable[..., None]:
        """Wraps `Popen.__init__`, to repair a child's PYTHONPATH or report an unreachable child."""
        signature = inspect.signature(start)

        @functools.wraps(start)
        def minded(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            # If the arguments are wrong, Popen itself raises the error below.
            with contextlib.suppress(TypeError, ValueError):
                given = signature.bind(*args, **kwargs).arguments
                env = os.environ if given.get("env") is None else given["env"]
                if not caller.startswith("pytest_c10d.") and self._can_reach(given["args"], env):
                    # Tests often replace PYTHONPATH for the script that they start.
                    is_lost = SITE not in env.get("PYTHONPATH", "")
                    if is_lost and len(args) <= list(signature.parameters).index("env"):
                        kwargs["env"] = {**env, "PYTHONPATH": path_with_the_site(env)}
            start(*args, **kwargs)

        return minded

    def _can_reach(self, command: Any, env: Mapping[str, str]) -> bool:
        """Tells whether a command's process can be reached, and reports an unreachable Python."""
        is_one_text = isinstance(command, (str, bytes, os.PathLike))
        words = (
            shlex.split(os.fsdecode(command)) if is_one_text else list(map(os.fsdecode, command))
        )
        if why := obstacle(words, has_variable=watched.VARIABLE in env):
            self.on_unreachable(why)
        return watched.VARIABLE in env and not why


def of(config: pytest.Config) -> Reach:
    """Returns the run's `Reach`, and makes it on the first call."""
    if _REACH not in config.stash:
        config.stash[_REACH] = Reach(config)
    return config.stash[_REACH]


def obstacle(words: Collection[str], *, has_variable: bool) -> str | None:
    """Returns the reason why the Python that a command starts will not be reached.

    Returns None if that Python will be reached, or if the command starts no Python.
    """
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
