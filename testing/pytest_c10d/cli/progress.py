"""Shows a run as it goes: a bar on a terminal, and plain lines anywhere else."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from ..report import terminal, wording
from ..report.records import Result

_SECONDS_BETWEEN_LINES = 10


class Meter:
    """It draws only when told of something: while a test runs, pytest captures the output."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._total = self._done = self._failed = 0
        self._shown = time.monotonic()
        self._bar: Progress | None = None

    def begin(self, total: int) -> None:
        if self._total or not total:
            return
        self._total = total
        if not self._console.is_interactive:
            terminal.say(self._console, f"Running {total} test{'s' * (total != 1)}")
            return
        current = Column(ratio=1, no_wrap=True, overflow="crop")
        self._bar = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[failed]}", style="red"),
            TextColumn("{task.description}", style="dim", markup=False, table_column=current),
            console=self._console,
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("starting ranks", total=total, failed="")
        self._bar.start()

    def starting(self, nodeid: str) -> None:
        if self._bar:
            name = wording.one_line(nodeid.rpartition("::")[2])
            failed = f"{self._failed} failed" if self._failed else ""
            self._bar.update(self._task, description=name, completed=self._done, failed=failed)
            self._bar.refresh()

    def finished(self, result: Result) -> None:
        self._done += 1
        self._failed += result.outcome == "failed"
        if not self._bar and time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            failed = f", {self._failed} failed" if self._failed else ""
            terminal.say(self._console, f"{self._done} of {self._total} done{failed}")

    def end(self) -> None:
        if self._bar:
            self._bar.stop()


class Countdown:
    """The same for work that lasts a given time."""

    def __init__(self, console: Console, seconds: float) -> None:
        self._console, self._seconds = console, seconds
        self._begun = self._shown = time.monotonic()
        self._bar = Progress(
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", style="dim"),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("starting ranks", total=seconds)

    def __enter__(self) -> "Countdown":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._begun >= self._seconds

    def show(self, text: str) -> None:
        now = time.monotonic()
        self._bar.update(self._task, description=text, completed=now - self._begun, refresh=True)
        if not self._console.is_interactive and now - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = now
            terminal.say(self._console, f"{now - self._begun:.0f} of {self._seconds:g} s: {text}")
