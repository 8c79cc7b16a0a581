"""The two things that `run_ranks` can run, as a rank runs them."""

import importlib.machinery
import inspect
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from .._compat import pytest_api
from ..errors import Misuse
from ..marks.body import RETURNED
from ..protocol import values
from ..protocol.orders import BareSession
from ..rank import ending, world
from . import program
from .caller import CallersBody


@dataclass(frozen=True)
class FunctionCall(CallersBody):
    """A function and its arguments."""

    pickled: bytes
    recording: str | None = None

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        __tracebackhide__ = True
        function, *args = pickle.loads(self.pickled)
        _record_in(self.recording)

        def call() -> None:
            __tracebackhide__ = True
            item.stash[RETURNED] = _pack(function(world.current(), *args))

        return call


@dataclass(frozen=True)
class Script(CallersBody):
    """A file to run as `__main__`."""

    exits = "zero passes"
    is_a_program = True
    argv: tuple[str, ...]
    session: BareSession | None = None
    recording: str | None = None

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        __tracebackhide__ = True
        path = self.argv[0]
        folder = os.path.dirname(os.path.realpath(path))
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        _record_in(self.recording)
        _forget_modules_of(folder)

        def run() -> None:
            __tracebackhide__ = True
            # Not runpy, which takes the module away again before exit handlers have run.
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            main.__file__, sys.argv = path, list(self.argv)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            sys.path.insert(0, folder)
            pytest_api.stop_rewriting_asserts()
            program.leave_pytest()
            try:
                exec(code, vars(main))
            except SystemExit as leaving:
                if leaving.code not in (None, 0):
                    raise
            # After a failure this is left to the rank's end, so that the report does not wait.
            ending.wind_up_program()

        return run


def _record_in(folder: str | None) -> None:
    if folder and (current := world.current()):
        from ..training import recorder

        recorder.start(folder, current.rank)


def _pack(value: object) -> bytes:
    if inspect.iscoroutine(value):
        value.close()
        pytest.fail("run_ranks takes no async function; wrap it in asyncio.run", pytrace=False)
    try:
        return values.dumps(value, "its value", "returned", on_cpu=True)
    except Misuse as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _forget_modules_of(folder: str) -> None:
    """The script's neighbours come before any namesakes that the runner has imported."""
    entries = list(os.scandir(folder))
    names = {entry.name.removesuffix(".py") for entry in entries if entry.name.endswith(".py")}
    names.update(e.name for e in entries if os.path.isfile(os.path.join(e.path, "__init__.py")))
    names -= sys.stdlib_module_names
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]
