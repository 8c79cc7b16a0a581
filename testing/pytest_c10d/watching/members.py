"""The processes of a watched world."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from .._compat import pools_api
from ..protocol import watched
from ..protocol.trace import Batch, GroupStates
from ..tracing.ring import Reader


class Member:
    """One process of a watched world, as seen through its trace for that world."""

    def __init__(self, trace: Reader) -> None:
        self._trace = trace
        self.status = trace.status
        self.has_worked = False
        """Whether the process has made a call or ended a task during the present test."""
        self.has_accounted = False
        """Whether the last record is the state of the groups, as when a task or the process ends.
        """

    def read(self) -> Batch:
        """Returns the next batch of the trace's records."""
        batch = self._trace.read()
        if batch.records:
            self.has_worked = True
            self.has_accounted = isinstance(batch.records[-1], GroupStates)
        return batch

    def has_left(self) -> bool:
        """Tells whether the process has ended, or has gone on to another world.

        A process that leaves in good order publishes a last status, which has no sample number.
        """
        status = self.status()
        return (status.state == "finished" and not status.sample) or not self.is_alive()

    def is_alive(self) -> bool:
        raise NotImplementedError

    def take_traceback(self) -> str:
        """Returns the traceback with which the process or its last task ended, or "" if none."""
        raise NotImplementedError


class Arrived(Member):
    """A process that the user's code has started, and that has announced itself in a file."""

    def __init__(self, stem: str, arrival: watched.Arrival) -> None:
        super().__init__(Reader(stem + watched.TRACE))
        self.stem = stem
        self.arrival = arrival
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(arrival.pid)
        # Reading the status maps the trace now, before its file can be deleted.
        self.status()

    def skip_records(self) -> bool:
        """Skips all unread records, and tells whether there were any."""
        batch = first = self.read()
        while batch.has_more:
            batch = self.read()
        return bool(first.records)

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = self._process
            return bool(
                process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            )
        return False

    def kill(self) -> None:
        """Kills the process and all of its descendants."""
        if not self._process:
            return
        with contextlib.suppress(psutil.Error):
            for process in [self._process, *self._process.children(recursive=True)]:
                process.kill()

    def take_traceback(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            path = Path(self.stem + watched.RAISED)
            text = path.read_text("utf-8")
            path.unlink()
            return text
        return ""

    def discard(self) -> None:
        """Closes the trace, and deletes the process's files."""
        self._trace.close()
        for suffix in (watched.TRACE, f"{watched.TRACE}.all", watched.RAISED):
            with contextlib.suppress(OSError):
                os.unlink(self.stem + suffix)


def end(members: Sequence[Arrived]) -> None:
    """Kills the processes, and terminates the pools that they are workers of.

    Idle workers are killed only after their pool is terminated, since a pool would wait for ever
    for the lock of a worker that was killed while idle.
    """
    alive = [one for one in members if one.is_alive()]
    pools = pools_api.pools_with({one.arrival.pid for one in alive}) if alive else []
    for one in alive:
        if not (pools and one.status().has_finished):
            one.kill()
    for pool in pools:
        pool.terminate()
    for one in alive:
        one.kill()
