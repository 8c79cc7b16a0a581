"""The controller's terminal: messages to the user, and the relay for a rank's debugger."""

import contextlib
import functools
import math
import pdb
import sys
import time
from collections.abc import Iterator, Mapping
from typing import get_args

import pytest

from ..._compat import pytest_api
from ...launch.base import RankProcess, wait_until
from ...launch.files import label
from ...protocol.orders import DebuggerInput, Debugging, PostMortem, When
from ...protocol.reports import DebuggerOutput, Message
from ...unpatched import Real
from ...verdict.causes import Raised, outcome_of
from ...verdict.decision import Verdict
from . import reporting

_STEP_SECONDS = 2.0
"""How long a rank keeps the terminal after a debugger's step. A step that takes longer may need
another rank, which is waiting for its own turn in the debugger."""


class Console:
    """The user's terminal, which is lent to one rank's debugger at a time."""

    def __init__(self, config: pytest.Config, notes: list[str]) -> None:
        self._config = config
        self._notes = notes
        self._paused = 0.0
        self.has_quit = False
        self.is_live = config.getoption("capture") == "no"
        """Whether the ranks' output is shown as they write it, as it is with `-s`."""

    def clock(self) -> float:
        """Returns the time that deadlines go by, which stands still while a debugger is open."""
        return Real.monotonic() - self._paused

    @functools.cached_property
    def debugging(self) -> Debugging:
        """Returns when the ranks should open a debugger, or the reason why they cannot."""
        at_start = self._config.getoption("trace", False)
        after_failure = self._config.getoption("usepdb", False)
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

    def converse(self, number: int, rank: RankProcess, said: DebuggerOutput) -> Message | None:
        """Relays a rank's debugger until the rank runs on. Returns its next message, if any."""
        with self._lent(f"debugger of rank {number}"):
            return self._relay(number, rank, said)

    def post_mortem(self, verdict: Verdict, ranks: Mapping[int, RankProcess]) -> bool:
        """Opens the debugger after a failure, and tells whether any rank could open it.

        It tries the ranks that raised the first cause, and then any that failed or were still busy.
        """
        cause = verdict.causes[0]
        result = verdict.result
        places = [(n, it.message) for n, it in cause.failures] if isinstance(cause, Raised) else []
        troubled = sorted(one.rank for one in result.ranks if outcome_of(one) in ("busy", "failed"))
        for number, message in (*places, *((rank, None) for rank in troubled)):
            if number in ranks and result.phase in get_args(When):
                ranks[number].send(PostMortem(message))
                said = wait_until(ranks[number].receive, math.inf, ranks[number].waitables)
                if isinstance(said, DebuggerOutput) and said.then == "prompt":
                    why = reporting.as_text(verdict, self._config)
                    with self._lent(f"debugger of rank {number}, after the failure", why):
                        self._relay(number, ranks[number], said)
                    return True
        return False

    def say(self, text: str) -> None:
        """Prints a message at once, to stderr, which xdist's workers share with the terminal."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\nc10d: {text}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def _lent(self, title: str, text: str = "") -> Iterator[None]:
        """Gives a debugger the terminal for the length of the block, and stops the clock."""
        began = time.monotonic()
        # pytest-timeout and pytest's faulthandler stop their timers when this hook is called.
        self._config.hook.pytest_enter_pdb(config=self._config, pdb=pdb.Pdb(readrc=False))
        try:
            with pytest_api.at_the_terminal(self._config):
                print(f"\n{text}\n{f' {title} '.center(80, '>')}")
                yield
                sys.stdout.flush()
        finally:
            self._paused += time.monotonic() - began

    def _relay(self, number: int, rank: RankProcess, heard: Message | None) -> Message | None:
        while isinstance(heard, DebuggerOutput):
            printed = label(number, rank.files.take_lines("stdout", unfinished=True))
            text, newline, prompt = heard.text.rpartition("\n")
            print(printed + text + newline, end="", flush=True)
            if heard.then == "prompt":
                rank.send(DebuggerInput(f"{'quit' if self.has_quit else _ask(prompt)}\n"))
            elif heard.then != "step":
                self.has_quit |= heard.then == "quit"
                return None
            seconds = _STEP_SECONDS if heard.then == "step" else math.inf
            heard = wait_until(rank.receive, seconds, rank.waitables)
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
