"""Starts the ranks of one call of `run_ranks`, and turns their verdict into its result."""

import inspect
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from .._compat import pytest_api
from ..controller.admission import requirements
from ..controller.hooks import HOOKS
from ..controller.running.ranked_test import RankedTest
from ..controller.running.script import Script, ScriptRun
from ..controller.telling import reporting
from ..diagnosis.tables import source_line
from ..early.script import COVERAGE
from ..errors import Misuse, StartError
from ..marks import marker
from ..marks.identity import key_of
from ..protocol import values
from ..protocol.orders import Environment, Program, Selection
from ..verdict.decision import Verdict, refusal
from ..verdict.results import RankResult
from .bodies import FunctionCall
from .caller import Caller

if TYPE_CHECKING:
    from ..training.records import Request

_SENT = "sent to the ranks"
_BETWEEN = ("pytest_c10d.run_ranks", "pytest_c10d.training")


@dataclass(frozen=True)
class ScriptOutput:
    """The whole output of one rank of a script, as `run_ranks.script` returns it."""

    stdout: str
    """All that the rank wrote to its standard output."""
    stderr: str
    """All that the rank wrote to its standard error."""


class Module(NamedTuple):
    """A script that is given by its name, as to `python -m`."""

    name: str


class Call(NamedTuple):
    """One call of `run_ranks`: which program to run, on how many ranks, and how."""

    size: int
    program: Any
    """A function, the path of a script, or a `Module`."""
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    """The keywords of the `ranks` marker that the call was given."""
    recording: "Request | None" = None
    """The request that has the ranks record their training, if they are to."""
    is_compared: bool = False
    """Whether the launch is one of a comparison, whose launches all get the same seeds."""
    folder: str | None = None
    """The folder in which the ranks work. None means this process's current folder."""
    variables: Environment = ()


def function(config: pytest.Config, call: Call) -> list[Any]:
    """Runs the call's function on fresh ranks, and returns its values in rank order."""
    __tracebackhide__ = True
    hooks = config.stash[HOOKS]

    def launch(item: pytest.Function, case: marker.Case) -> tuple[Verdict, None]:
        caller = Caller.now(case, _marks_of(item))
        body = FunctionCall(
            caller._replace(folder=call.folder or caller.folder),
            _pack_call(call.program, call.args),
            test=key_of(item),
            variables=(*hooks.changed_variables(), *call.variables),
            # The function may be of the test's module, which the ranks must then have imported.
            only=Selection(key_of(item)[:1], names={}),
            recording=call.recording,
            is_compared=call.is_compared,
        )
        return RankedTest(item, hooks.controller.pools, case, body).run_whole(), None

    result = _run(config, call.size, call.keywords, launch)[0].result
    return [_unpack(result.of(rank)) for rank in range(result.size)]


def script(config: pytest.Config, call: Call) -> list[ScriptOutput]:
    """Runs the call's script on each rank, and returns the outputs in rank order."""
    __tracebackhide__ = True
    hooks = config.stash[HOOKS]

    def launch(item: pytest.Function, case: marker.Case) -> tuple[Verdict, list[tuple[str, str]]]:
        if call.keywords.get("init") or call.keywords.get("torchrun_env") is False:
            raise Misuse("a script always gets torchrun's variables, and makes its own group")
        argv = (*_command_for(call, item), *map(_as_argument, call.args))
        variables = (*hooks.changed_variables(), ("PYTEST_VERSION", None), *_for_coverage())
        body = Script(
            Program(argv, call.folder or os.getcwd(), call.recording, _setup_of(item, case)),
            test=key_of(item),
            variables=(*variables, *call.variables),
            recording=call.recording,
            is_compared=call.is_compared,
        )
        return ScriptRun(item, hooks.controller.pools, case, body).run()

    keywords = call.keywords | {"init": False, "torchrun_env": True}
    outputs = _run(config, call.size, keywords, launch)[1]
    return [ScriptOutput(*(text.replace(os.linesep, "\n") for text in both)) for both in outputs]


def _run(
    config: pytest.Config,
    size: int,
    keywords: dict[str, Any],
    launch: Callable[[pytest.Function, marker.Case], tuple[Verdict, Any]],
) -> tuple[Verdict, Any]:
    """Calls `launch` for the current test, and returns its verdict and value.

    Unless the verdict is a pass, it raises the exception that fails or skips the test.
    """
    __tracebackhide__ = True
    item = config.stash[HOOKS].current
    note = ""
    assert isinstance(item, pytest.Function)
    try:
        case = marker.case_of_call(item, size, keywords)
        requirements.skip_if_lacking(item, case)
        verdict, value = launch(item, case)
        if verdict.outcome != "passed":
            note = _where_it_was_started()
    except (Misuse, StartError) as error:
        verdict = refusal(f"run_ranks: {error}")
    if failure := reporting.exception_for(verdict, config, note):
        raise failure
    return verdict, value


def _where_it_was_started() -> str:
    """Returns a note of the line that asked for ranks, since a test may ask several times.

    The note is empty for a `c10d-test` command, which has no line to show.
    """
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") in _BETWEEN:
        frame = frame.f_back
    if frame.f_globals.get("__package__") == "pytest_c10d.cli":
        return ""
    return f"Started at {source_line((frame.f_code.co_filename, frame.f_lineno, ''))}"


def _command_for(call: Call, item: pytest.Item) -> list[str]:
    """Returns the interpreter's arguments that name the script: its path, or `-m` and a name."""
    path = call.program
    if isinstance(path, Module):
        return ["-m", path.name]
    if not isinstance(path, (str, os.PathLike)):
        raise Misuse(f"a script is given by its path; got {path!r}")
    places = list(dict.fromkeys(folder / path for folder in (Path.cwd(), item.path.parent)))
    for place in places:
        if place.is_file():
            # The path stays as it was given, if torchrun would find the script by it too.
            return [os.fspath(path) if place is places[0] and not call.folder else str(place)]
    raise Misuse(f"there is no script at {' or '.join(map(str, places))}")


def _marks_of(item: pytest.Item) -> list[pytest.Mark]:
    """Returns the test's marks that apply in the ranks too: its warning filters and its xfail."""
    marks = list(item.iter_markers("filterwarnings"))
    if xfail := pytest_api.evaluated_xfail(item):
        # Whether a pass is unexpected depends on the rest of the test.
        marks.append(pytest.mark.xfail(reason=xfail.reason, raises=xfail.raises, strict=False).mark)
    return marks


def _pack_call(function: object, args: tuple[Any, ...]) -> bytes:
    """Pickles a function with its arguments. If that fails, the error names the part at fault."""
    if not callable(function):
        raise Misuse(f"{function!r} is not a function; for a file, use run_ranks.script")
    try:
        # The function and its arguments are pickled together, so that an object which two of them
        # hold stays one object.
        return values.dumps((function, *args), "the call", _SENT)
    except Misuse:
        for number, part in enumerate((function, *args)):
            values.dumps(part, f"argument {number}" if number else "the function", _SENT)
        raise


def _setup_of(item: pytest.Function, case: marker.Case) -> tuple[tuple[str, ...], bytes] | None:
    """Returns `sys.path` and the backend's pickled setup for a script, or None without a setup."""
    if case.backend.setup is None:
        return None
    plugins = filter(inspect.ismodule, item.config.pluginmanager.get_plugins())
    # What the setup needs from these modules is copied. A script would otherwise import the tests,
    # with all that they do as they load.
    copied = [item.module, *(one for one in plugins if one.__name__.endswith("conftest"))]
    return tuple(sys.path), values.dumps(
        case.backend.setup, "the backend's setup", _SENT, copied=copied
    )


def _for_coverage() -> Environment:
    """Returns the variable that has a script measure coverage, if this process does so."""
    coverage = sys.modules.get("coverage")
    config = coverage and getattr(coverage.Coverage.current(), "config", None)
    return ((COVERAGE, config.serialize()),) if hasattr(config, "serialize") else ()  # type: ignore[union-attr]


def _as_argument(value: object) -> str:
    if not isinstance(value, (str, os.PathLike, int, float)):
        raise Misuse(f"a script's argument is text, a path or a number; got {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _unpack(known: RankResult) -> Any:
    """Returns the value of a rank's function, or None if the rank died or froze on purpose."""
    __tracebackhide__ = True
    data = known.report.returned if known.report else None
    try:
        return None if data is None else pickle.loads(data)
    except Exception as error:
        raise pytest.fail.Exception(
            f"run_ranks: the value of rank {known.rank} could not be returned, since it cannot be "
            f"unpickled: {type(error).__name__}: {error}"
        ) from None
