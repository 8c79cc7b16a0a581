import contextlib
import functools
import pdb
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import wait

import pytest

from .._compat import pytest_api
from ..launch.base import RankProcess
from ..launch.files import label
from ..protocol.orders import Debugging, PostMortem, Typed
from ..protocol.reports import Heard, Said
from ..unpatched import Real

_TICK = 0.05
_STEP_SECONDS = 2.0
"""A step that takes longer may need a rank that is waiting for its turn."""


class Console:
    """The user's terminal, which it lends to one rank's debugger at a time."""

    def __init__(self, config: pytest.Config, notes: list[str]) -> None:
        self._config, self._notes = config, notes
        self._paused = 0.0
        self.has_quit = False

    def clock(self) -> float:
        """The time that deadlines go by. It stands still while a debugger is open."""
        return Real.monotonic() - self._paused

    @functools.cached_property
    def debugging(self) -> Debugging:
        at_start, after_failure = (self._config.getoption(n, False) for n in ("trace", "usepdb"))
        if hasattr(self._config, "workerinput"):
            obstacle = "xdist's workers have no terminal; run without -n"
        else:
            with pytest_api.at_the_terminal(self._config):
                if sys.stdin and sys.stdin.isatty():
                    return Debugging(None, at_start, after_failure)
            obstacle = "there is no terminal; run pytest in one, or use --showlocals or -s"
        if at_start or after_failure:
            self._notes.append(f"--pdb and --trace cannot stop in a rank: {obstacle}")
        return Debugging(obstacle)

    def converse(self, number: int, rank: RankProcess, said: Said) -> Heard | None:
        """Until the rank runs on. Gives what else it has been heard to say by then."""
        with self._lent(f"debugger of rank {number}"):
            return self._relay(number, rank, said)

    def post_mortem(self, number: int, rank: RankProcess, message: str | None, why: str) -> bool:
        """False if the rank has nothing to show."""
        rank.send(PostMortem(message))
        said = _next_from(rank, None)
        if not (isinstance(said, Said) and said.then == "prompt"):
            return False
        with self._lent(f"debugger of rank {number}, after the failure", why):
            self._relay(number, rank, said)
        return True

    @contextlib.contextmanager
    def _lent(self, title: str, text: str = "") -> Iterator[None]:
        began = time.monotonic()
        # pytest-timeout and pytest's faulthandler stop their timers on this.
        self._config.hook.pytest_enter_pdb(config=self._config, pdb=pdb.Pdb(readrc=False))
        try:
            with pytest_api.at_the_terminal(self._config):
                print(f"\n{text}\n{f' {title} '.center(80, '>')}")
                yield
                sys.stdout.flush()
        finally:
            self._paused += time.monotonic() - began

    def _relay(self, number: int, rank: RankProcess, heard: Heard | None) -> Heard | None:
        while isinstance(heard, Said):
            printed = label(number, rank.files.take_lines("stdout", unfinished=True))
            text, newline, prompt = heard.text.rpartition("\n")
            print(printed + text + newline, end="", flush=True)
            if heard.then == "prompt":
                rank.send(Typed(f"{'quit' if self.has_quit else _ask(prompt)}\n"))
            elif heard.then != "step":
                self.has_quit |= heard.then == "quit"
                return None
            heard = _next_from(rank, _STEP_SECONDS if heard.then == "step" else None)
        return heard


def _ask(prompt: str) -> str:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing.
    while True:
        try:
            return input(prompt)
        except EOFError:
            return "EOF"
        except KeyboardInterrupt:
            print("\n--KeyboardInterrupt--")


def _next_from(rank: RankProcess, seconds: float | None) -> Heard | None:
    began = time.monotonic()
    while (heard := rank.receive()) is None:
        if seconds is not None and time.monotonic() - began > seconds:
            return None
        if waitables := rank.waitables():
            wait(waitables, _TICK)
        else:
            time.sleep(_TICK)
    return heard
