"""The display of a command's progress."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from ..report import terminal

_SECONDS_BETWEEN_LINES = 10


class Meter:
    """A display of progress: a bar on a terminal, and an occasional plain line anywhere else.

    The meter draws only when it is told to, since pytest captures the output while a test runs.
    """

    def __init__(self, console: Console, total: float) -> None:
        self._console = console
        self.total = total
        self._shown = time.monotonic()
        current = Column(ratio=1, no_wrap=True, overflow="crop")
        self._bar = Progress(
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
            TextColumn("{task.fields[current]}", style="dim", markup=False, table_column=current),
            console=console,
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("starting ranks", total=total, current="")
        self._bar.start()

    def show(self, done: float, summary: str, current: str = "") -> None:
        """Shows how much of the total is done, with a summary and the name of the current test."""
        self._bar.update(
            self._task, completed=done, description=summary, current=current, refresh=True
        )
        if self._bar.disable and time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            terminal.say(self._console, summary)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
