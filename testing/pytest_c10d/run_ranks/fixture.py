import inspect
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    from ..training.recording import Recording

_SENT = "sent to the ranks"


@dataclass(frozen=True)
class Output:
    """All that one rank of a script has written."""

    stdout: str
    stderr: str


class RunRanks:
    """The value of the `run_ranks` fixture."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._hooks = config, config.stash[HOOKS]

    def __call__(
        self, size: int, function: Callable[..., Any], /, *args: Any, **keywords: Any
    ) -> list[Any]:
        """Call `function(world, *args)` on fresh ranks, and give their values in rank order."""
        __tracebackhide__ = True
        return self._call(size, function, args, keywords)

    def script(
        self, size: int, path: str | os.PathLike[str], /, *args: object, **keywords: Any
    ) -> list[Output]:
        """Run a file as `__main__` on fresh ranks, as torchrun would."""
        __tracebackhide__ = True
        return self._script(size, path, args, keywords)

    def record(
        self,
        size: int,
        program: Callable[..., Any] | str | os.PathLike[str],
        /,
        *args: Any,
        **keywords: Any,
    ) -> "Recording":
        """Run a function or a script as the others do, and keep each of its optimizer steps."""
        __tracebackhide__ = True
        from ..training import recording

        pools = self._hooks.controller.pools
        if pools.leader and pools.leader.cluster.hosts(len(pools.leader.cluster.positions)) > 1:
            pytest.fail("run_ranks.record needs all ranks on one host", pytrace=False)
        pools.workspace.make_folders()
        folder = recording.Folder(pools.workspace.new_path("recording"))
        run: Any = self._call if callable(program) else self._script
        try:
            return recording.read(folder, run(size, program, args, keywords, str(folder.path)))
        except BaseException:
            folder.remove()
            raise

    def _call(
        self,
        size: int,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        recording: str | None = None,
    ) -> list[Any]:
        __tracebackhide__ = True

        def launch(item: pytest.Function, case: marker.Case) -> tuple[Verdict, None]:
            body = FunctionCall(
                Caller.now(case, _marks_of(item)),
                _pack_call(function, args),
                test=key_of(item),
                variables=self._hooks.changed_variables(),
                # The function may be of the test's module, which the ranks must then have imported.
                only=Selection(key_of(item)[:1], names={}),
                recording=recording,
            )
            return RankedTest(item, self._hooks.controller.pools, case, body).run_whole(), None

        result = self._run(size, keywords, launch)[0].result
        return [_unpack(result.of(rank)) for rank in range(result.size)]

    def _script(
        self,
        size: int,
        path: object,
        args: tuple[object, ...],
        keywords: dict[str, Any],
        recording: str | None = None,
    ) -> list[Output]:
        __tracebackhide__ = True

        def launch(item: pytest.Function, case: marker.Case) -> tuple[Verdict, Any]:
            if keywords.get("init") or keywords.get("torchrun_env") is False:
                raise Misuse("a script always gets torchrun's variables, and makes its own group")
            argv = (self._find(path), *map(_as_argument, args))
            program = Program(argv, os.getcwd(), recording, _setup_of(item, case))
            variables = (
                *self._hooks.changed_variables(),
                ("PYTEST_VERSION", None),
                *_for_coverage(),
            )
            body = Script(program, test=key_of(item), variables=variables, recording=recording)
            return ScriptRun(item, self._hooks.controller.pools, case, body).run()

        outputs = self._run(size, keywords | {"init": False, "torchrun_env": True}, launch)[1]
        return [Output(*(text.replace(os.linesep, "\n") for text in both)) for both in outputs]

    def _run(
        self,
        size: int,
        keywords: dict[str, Any],
        launch: Callable[[pytest.Function, marker.Case], tuple[Verdict, Any]],
    ) -> tuple[Verdict, Any]:
        """Gives what `launch` does, if that is a pass."""
        __tracebackhide__ = True
        item, note = self._hooks.current, ""
        assert isinstance(item, pytest.Function)
        try:
            case = marker.case_of_call(item, size, keywords)
            requirements.skip_if_lacking(item, case)
            verdict, value = launch(item, case)
            frame = sys._getframe(3)
            is_a_commands = frame.f_globals.get("__package__") == "pytest_c10d.cli"
            if verdict.outcome != "passed" and not is_a_commands:
                # A test may ask for ranks several times.
                note = f"Started at {source_line((frame.f_code.co_filename, frame.f_lineno, ''))}"
        except (Misuse, StartError) as error:
            verdict = refusal(f"run_ranks: {error}")
        if failure := reporting.exception_for(verdict, item.config, note):
            raise failure
        return verdict, value

    def _find(self, path: object) -> str:
        if not isinstance(path, (str, os.PathLike)):
            raise Misuse(f"a script is given by its path; got {path!r}")
        assert self._hooks.current is not None
        folders = (Path.cwd(), self._hooks.current.path.parent)
        places = list(dict.fromkeys(folder / path for folder in folders))
        for place in places:
            if place.is_file():
                # As it was given, where torchrun would find it too.
                return os.fspath(path) if place is places[0] else str(place)
        raise Misuse(f"there is no script at {' or '.join(map(str, places))}")


def _marks_of(item: pytest.Item) -> list[pytest.Mark]:
    marks = list(item.iter_markers("filterwarnings"))
    if xfail := pytest_api.evaluated_xfail(item):
        # Whether a pass is unexpected depends on the rest of the test.
        marks.append(pytest.mark.xfail(reason=xfail.reason, raises=xfail.raises, strict=False).mark)
    return marks


def _pack_call(function: object, args: tuple[Any, ...]) -> bytes:
    if not callable(function):
        raise Misuse(f"{function!r} is not a function; for a file, use run_ranks.script")
    try:
        # Together, so that an object which two of them hold stays one.
        return values.dumps((function, *args), "the call", _SENT)
    except Misuse:
        for number, part in enumerate((function, *args)):
            values.dumps(part, f"argument {number}" if number else "the function", _SENT)
        raise


def _setup_of(item: pytest.Function, case: marker.Case) -> tuple[tuple[str, ...], bytes] | None:
    if case.backend.setup is None:
        return None
    plugins = filter(inspect.ismodule, item.config.pluginmanager.get_plugins())
    # A script would otherwise import the tests, with all that those do as they load.
    copied = [item.module, *(one for one in plugins if one.__name__.endswith("conftest"))]
    return tuple(sys.path), values.dumps(
        case.backend.setup, "the backend's setup", _SENT, copied=copied
    )


def _for_coverage() -> Environment:
    """Has a script measure its lines, if this process does."""
    coverage = sys.modules.get("coverage")
    config = coverage and getattr(coverage.Coverage.current(), "config", None)
    return ((COVERAGE, config.serialize()),) if hasattr(config, "serialize") else ()  # type: ignore[union-attr]


def _as_argument(value: object) -> str:
    if not isinstance(value, (str, os.PathLike, int, float)):
        raise Misuse(f"a script's argument is text, a path or a number; got {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _unpack(known: RankResult) -> Any:
    """None for a rank that died or froze on purpose."""
    __tracebackhide__ = True
    data = known.report.returned if known.report else None
    try:
        return None if data is None else pickle.loads(data)
    except Exception as error:
        raise pytest.fail.Exception(
            f"run_ranks: the value of rank {known.rank} could not be returned, since it cannot be "
            f"unpickled: {type(error).__name__}: {error}"
        ) from None
