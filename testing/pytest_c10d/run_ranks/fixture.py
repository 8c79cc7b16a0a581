import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..controller import reporting, requirements
from ..controller.hooks import HOOKS
from ..controller.ranked_test import RankedTest
from ..diagnosis.tables import source_line
from ..errors import Misuse, StartError
from ..launch import torchrun_env
from ..marks import marker
from ..marks.body import Body
from ..protocol import values
from ..verdict.decision import Verdict, refusal
from ..verdict.results import RankResult
from . import bare_session
from .bodies import FunctionCall, Script
from .caller import Caller, changed_variables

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

        def body(caller: Caller) -> FunctionCall:
            if not callable(function):
                raise Misuse(f"{function!r} is not a function; for a file, use run_ranks.script")
            try:
                # Together, so that an object which two of them hold stays one.
                pickled = values.dumps((function, *args), "the call", _SENT)
                return FunctionCall(caller, pickled, recording)
            except Misuse:
                for number, part in enumerate((function, *args)):
                    values.dumps(part, f"argument {number}" if number else "the function", _SENT)
                raise

        result = self._run(size, keywords, body, is_script=False)[1].result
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

        def body(caller: Caller) -> Script:
            if keywords.get("init") or keywords.get("torchrun_env") is False:
                raise Misuse("a script always gets torchrun's variables, and makes its own group")
            argv = (self._find(path), *map(_as_argument, args))
            return Script(caller, argv, bare_session.empty(self._config), recording)

        ranked, _ = self._run(
            size, keywords | {"init": False, "torchrun_env": True}, body, is_script=True
        )
        return [
            Output(*(text.replace(os.linesep, "\n") for text in both)) for both in ranked.output
        ]

    def _run(
        self,
        size: int,
        keywords: dict[str, Any],
        body: Callable[[Caller], Body],
        *,
        is_script: bool,
    ) -> tuple[RankedTest, Verdict]:
        __tracebackhide__ = True
        item, note = self._hooks.current, ""
        assert isinstance(item, pytest.Function)
        try:
            case = marker.case_of_call(item, size, keywords)
            # A script's ranks do not collect, so they lack the variables that collecting has set.
            before = self._hooks.at_the_start[0] if is_script else self._hooks.environment
            changed, unset = changed_variables(before)
            for name in torchrun_env.FOR_EACH_RANK if case.torchrun_env else ():
                changed.pop(name, None)
            marks = ("xfail",) if is_script else ("xfail", "filterwarnings")
            made = body(Caller.of(item, case, unset, marks))
            case = replace(case, env=changed | {**case.env})
            requirements.skip_if_lacking(item, case)
            ranked = RankedTest(item, self._hooks.controller.pools, case, made)
            verdict, frame = ranked.run_whole(), sys._getframe(3)
            is_a_commands = frame.f_globals.get("__package__") == "pytest_c10d.cli"
            if verdict.outcome != "passed" and not is_a_commands:
                # A test may ask for ranks several times.
                note = f"Started at {source_line((frame.f_code.co_filename, frame.f_lineno, ''))}"
        except (Misuse, StartError) as error:
            verdict = refusal(f"run_ranks: {error}")
        if failure := reporting.exception_for(verdict, item.config, note):
            raise failure
        return ranked, verdict

    def _find(self, path: object) -> str:
        if not isinstance(path, (str, os.PathLike)):
            raise Misuse(f"a script is given by its path; got {path!r}")
        assert self._hooks.current is not None
        folders = (Path.cwd(), self._hooks.current.path.parent)
        places = list(dict.fromkeys(folder / path for folder in folders))
        for place in places:
            if place.is_file():
                return str(place)
        raise Misuse(f"there is no script at {' or '.join(map(str, places))}")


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
