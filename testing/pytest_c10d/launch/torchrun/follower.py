"""The follower: what a process that torchrun has launched does, unless it is rank 0's."""

import operator
import shutil
import socket
import sys
import threading
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import pytest

from ...errors import StartError
from ...marks import options
from ...protocol.hosts import Answer, Event, Hello, Request
from ...protocol.orders import Seat
from ...protocol.reports import Exited
from ..base import RankProcess, wait_for
from ..local import LocalLauncher
from ..torchrun_env import TorchrunLaunch
from ..workspace import Workspace, WorkspaceMaker
from . import handshake
from . import link as links
from .leader import SAME_TESTS, for_host


def _beat(link: links.Link) -> None:
    """Sends a heartbeat every second, so that the leader knows that this follower is alive."""
    while link.is_open:
        link.send(links.HEARTBEAT)
        time.sleep(1)


class Follower:
    """A launched process other than rank 0's, which looks after at most one rank of each world.

    A follower passes its ranks' messages to the leader, and reports no test itself.
    """

    def __init__(
        self, config: pytest.Config, launch: TorchrunLaunch, maker: WorkspaceMaker
    ) -> None:
        """Connects to the leader, and waits for it for as long as the start timeout allows."""
        settings = config.stash[options.SETTINGS]
        try:
            self._link = handshake.connect(launch, settings.start_timeout)
        except (OSError, EOFError, RuntimeError) as error:
            late = f"the process of rank 0 did not come within {settings.start_timeout:g} s"
            raise StartError(f"{late} ({error}). {SAME_TESTS}") from None
        self._launch = launch
        self._maker = maker
        self._folder = maker.new_folder()
        self._link.send(Hello(launch.position, socket.gethostname(), str(self._folder)))
        threading.Thread(target=_beat, args=(self._link,), daemon=True).start()
        self._launcher = LocalLauncher(settings, self._make_workspace)
        self._ranks: dict[int, RankProcess] = {}
        self._watched: set[int] = set()
        self._farewell: Answer | None = None

    def serve(self) -> None:
        """Serves the leader's requests until the leader says goodbye or is lost."""
        try:
            self._relay()
        finally:
            self._close()

    def linger(self) -> int:
        """Waits until the leader's process has ended, and returns the status to exit with.

        After a goodbye the status is 0, because any other status makes torchrun end the leader
        before the leader has reported.
        """
        if not self._farewell:
            address = self._launch.master_address
            print(f"c10d: lost the process of rank 0 at {address}", file=sys.stderr)
            return 1
        self._link.send(self._farewell)
        while self._link.is_open:
            wait(self._link.waitables())
            self._link.receive()
        return 0

    def _relay(self) -> None:
        """Carries out the leader's requests, and passes the ranks' messages on to the leader."""
        while self._link.is_open and not self._farewell:
            wait_for([self._ranks[number] for number in self._watched], *self._link.waitables())
            while (message := self._link.receive()) is not None:
                self._handle(message)
            for number in list(self._watched):
                while event := self._ranks[number].receive():
                    self._link.send(Event(number, event))
                    if isinstance(event, Exited):
                        self._watched.remove(number)
                        break

    def _close(self) -> None:
        self._launcher.close()
        self._watched.clear()
        while self._ranks:
            self._ranks.popitem()[1].close()
        # An output file that is still there was named in a report, which showed only a part of it.
        named = (*self._folder.glob("rank-*.std*"), *self._folder.glob("rank-*.exception"))
        if not (named and self._farewell):
            shutil.rmtree(self._folder, ignore_errors=True)

    def _handle(self, request: Request) -> None:
        if request.action == "dismiss":
            # The answer ends the leader's session, so `linger` sends it after this session's end.
            self._farewell = Answer(request.id, None)
            return
        self._link.send(Answer(request.id, getattr(self, f"_on_{request.action}")(*request.args)))

    def _on_welcome(self, shared_root: str, seed: int, chosen: object) -> None:
        self._as_the_leader = {"shared_root": Path(shared_root), "seed": seed, "options": chosen}

    def _on_start(self, number: int, seat: Seat) -> None:
        try:
            [self._ranks[number]] = self._launcher.start([seat])
        except StartError as error:
            self._link.send(Event(number, Exited(None, str(error))))
            return
        self._watched.add(number)

    def _on_invoke(
        self, number: int, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """Calls a method of a rank's process, or of one of its attributes, as in "files.take"."""
        if number not in self._ranks:
            return None
        rank = self._ranks[number]
        if method == "close":
            self._watched.discard(number)
        elif method == "files.discard":
            del self._ranks[number]
        return operator.attrgetter(method)(rank)(*args, **kwargs)

    def _make_workspace(self) -> Workspace:
        workspace = self._maker.make(self._folder, links.interface_of(self._link.own_address))
        return for_host(workspace, self._launch.position.rank, **self._as_the_leader)
