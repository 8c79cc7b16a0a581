"""`c10d-test fuzz`, which finds a program that a backend gets wrong, and writes it as a test."""

import contextlib
import itertools
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pytest
from rich.console import Console

from ..backends import registry
from ..controller.telling.rerun import as_typed
from ..errors import Misuse, RankFailure, RankHang
from ..marks.options import SETTINGS
from ..report import terminal
from .plugin import Target
from .progress import Meter
from .session import Session

if TYPE_CHECKING:
    from ..common.comm.programs.step import Program
    from ..run_ranks.fixture import RunRanks

_SIZES = (2, 3, 4, 5)
_STEPS = 80
_DEADLINE = 30.0
_LEAST_SHRINKING_DEADLINE = 3.0
_SECONDS_OF_SHRINKING = 300


class Find(NamedTuple):
    """A program that fails, with its failure."""

    program: "Program"
    failure: RankFailure


def run(console: Console, target: Target, seconds: float, seed: int) -> int:
    """Searches for a failing program, writes it to a test file, and returns the exit status."""
    backend = target.backend
    setup = target.setup
    if len(registry.split(backend)) > 1:
        raise Misuse(f"fuzz searches one backend; {backend!r} names several")
    search = Search(console, target, seconds, seed)
    session = Session(console, target.command("fuzz"), counts=False)
    status = session.main(["starting.py", "searching.py"], target, [search])
    if session.show_why_it_could_not_start():
        return pytest.ExitCode.TESTS_FAILED
    done = f"{search.programs:,} programs, {search.calls:,} calls, seed {seed}"
    if found := search.found:
        terminal.say(console, f"\n{found.failure}\n")
        text = _as_test(found.program, backend)
        calls = len(found.program.steps)
        terminal.say(console, f"FAILED after {done}. It shrank to {calls} call(s):", "bold red")
        terminal.say(console, f"\n{text}")
        options = [f"--c10d-backend={backend}", f"--c10d-setup={setup}"] if setup else []
        rerun = as_typed(["python", "-m", "pytest", _write(text, backend, seed), *options])
        terminal.say(console, f"Reproduce with: {rerun}")
        return pytest.ExitCode.TESTS_FAILED
    tests = session.run.tests if session.run else ()
    if status == pytest.ExitCode.OK and search.calls:
        terminal.say(console, f"Found nothing in {done}.", "green")
        return status
    why = next((test.detail or test.reason for test in tests if test.detail or test.reason), "")
    terminal.say(console, f"The search stopped after {done}. {why}", "yellow")
    return status or pytest.ExitCode.NO_TESTS_COLLECTED


class Search:
    """The plugin that draws random programs in pytest's process, and runs each on fresh ranks."""

    def __init__(self, console: Console, target: Target, seconds: float, seed: int) -> None:
        self._console = console
        self._target = target
        self._seconds = seconds
        self._seed = seed
        self.programs = 0
        self.calls = 0
        self.found: Find | None = None

    @pytest.fixture
    def search(self, request: pytest.FixtureRequest) -> Iterator[Callable[["RunRanks"], None]]:
        """Provides the function that does the search, as the body of the suite's only test."""
        self._deadline = request.config.stash[SETTINGS].timeout or _DEADLINE
        capture = request.config.pluginmanager.get_plugin("capturemanager")
        uncaptured = capture.global_and_fixture_disabled if capture else contextlib.nullcontext

        def search(run_ranks: "RunRanks") -> None:
            with uncaptured(), contextlib.closing(Meter(self._console, self._seconds)) as meter:
                self._search(run_ranks, meter)

        yield search

    def _search(self, run_ranks: "RunRanks", meter: Meter) -> None:
        """Runs programs until the time is up or a program fails, and shrinks that program."""
        # These modules import torch, which the command line puts off until it is needed.
        from ..common.comm.kit.scope import Scope
        from ..common.comm.programs import drawing, running, shrinking

        backend = registry.resolve(self._target.backend, self._target.setup)
        scope = Scope(backend)
        found = None
        sizes = [size for size in backend.world_sizes or _SIZES if size > 1]

        def failure_of(program: "Program", deadline: float) -> RankFailure | None:
            try:
                run_ranks(program.size, running.run, program.steps, timeout=deadline)
            except RankFailure as failure:
                return failure
            return None

        def show(text: str) -> None:
            spent = time.monotonic() - started
            meter.show(spent, f"{spent:.0f} of {self._seconds:g} s: {text}")

        slowest = 0.0
        started = time.monotonic()
        for number in itertools.count():
            if not sizes or (self.calls and time.monotonic() - started >= self._seconds):
                return
            program = drawing.draw((self._seed, number), sizes[number % len(sizes)], _STEPS, scope)
            if not program.steps:
                pytest.skip(f"{backend} declares every operation unsupported")
            begun = time.monotonic()
            try:
                found = failure_of(program, self._deadline)
            except pytest.skip.Exception:
                # The machine has too few devices for that many ranks.
                sizes.remove(program.size)
                if sizes:
                    continue
                raise
            self.programs += 1
            self.calls += len(program.steps)
            if found:
                break
            slowest = max(slowest, time.monotonic() - begun) if number else 0.0
            show(f"{self.programs:,} programs, {self.calls:,} calls")
        assert found is not None
        self.found = Find(program, found)
        give_up = time.monotonic() + _SECONDS_OF_SHRINKING
        # Each try that hangs costs its whole deadline, so shrinking uses a shorter deadline.
        patience = min(self._deadline, max(_LEAST_SHRINKING_DEADLINE, 3 * slowest))

        def fails(smaller: "Program") -> bool:
            if time.monotonic() > give_up:
                return False
            failure = failure_of(smaller, patience)
            # Under the shorter deadline, a slow program looks like a hang.
            if failure and isinstance(failure, RankHang) == isinstance(found, RankHang):
                self.found = Find(smaller, failure)
            assert self.found is not None
            show(f"shrinking: {len(self.found.program.steps)} calls")
            return self.found.program is smaller

        for _ in shrinking.shrink(program, scope, fails):
            pass


def _as_test(program: "Program", backend: str) -> str:
    """Returns the source of a test file that runs the program."""
    steps = "".join(f"        {step!r},\n".replace("'", '"') for step in program.steps)
    return (
        '"""Found by c10d-test fuzz. Each rank makes these calls, and checks their results."""\n\n'
        "import pytest\n\n"
        "from pytest_c10d.common.comm.programs import Call, Step, run\n\n\n"
        f"@pytest.mark.ranks({program.size}, backend={json.dumps(backend)})\n"
        "def test_found(world):\n"
        f"    steps = [\n{steps}    ]\n"
        "    run(world, steps)\n"
    )


def _write(text: str, backend: str, seed: int) -> str:
    """Writes the test to a new file, never over an existing one, and returns the file's name."""
    stem = re.sub(r"\W+", "_", f"test_fuzz_{backend}_{seed}").lower()
    for suffix in itertools.chain([""], (f"_{number}" for number in itertools.count(2))):
        try:
            with Path(f"{stem}{suffix}.py").open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            continue
        except OSError as error:
            raise Misuse(f"cannot write the test above to {stem}.py: {error.strerror}") from None
        break
    return f"{stem}{suffix}.py"
