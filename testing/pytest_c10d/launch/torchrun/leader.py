"""The leader: rank 0's launched process, and its handles on the followers and their ranks."""

import collections
import functools
import itertools
import shutil
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ...errors import StartError
from ...protocol.hosts import Action, Answer, Event, Hello, Request
from ...protocol.orders import Order, Seat
from ...protocol.reports import Exited, Message
from ...protocol.trace import Batch, Status
from ..base import RankProcess
from ..torchrun_env import Cluster, TorchrunLaunch
from ..workspace import Workspace, WorkspaceMaker
from . import handshake
from . import link as links

SAME_TESTS = "Every launched process must select the same tests."
_ANSWER_SECONDS = 120


def for_host(workspace: Workspace, position: int, **changes: Any) -> Workspace:
    """Returns a copy of a workspace for one launched process, with changes to its invocation."""
    invocation = workspace.invocation._replace(**changes)
    return replace(workspace, position=position, invocation=invocation)


class RemoteHost:
    """The leader's end of the link to one follower.

    The follower counts as lost if it falls silent, or takes more than `seconds` over a request.
    """

    def __init__(self, link: links.Link, seconds: float) -> None:
        self._link = link
        self._seconds = seconds
        hello: Hello = link.connection.recv()
        self.position = hello.position
        self.folder = hello.folder
        self.name = f"{hello.host_name} (torchrun rank {hello.position.rank})"
        self.events: dict[int, collections.deque[Message]] = {}
        self._ids = itertools.count()
        self._deadlines: dict[int, float] = {}
        self._answers: dict[int, Any] = {}
        self._heard_at = time.monotonic()

    @property
    def is_lost(self) -> bool:
        self._listen()
        return not self._link.is_open

    def tell(self, action: Action, *args: Any) -> int:
        """Sends a request without waiting for the answer, and returns the request's id."""
        request = Request(next(self._ids), action, args)
        self._deadlines[request.id] = time.monotonic() + self._seconds
        self._link.send(request)
        return request.id

    def ask(self, action: Action, *args: Any) -> Any:
        """Sends a request and returns the answer, or None if the follower is lost."""
        awaited = self.tell(action, *args)
        while not self.is_lost and awaited in self._deadlines:
            wait(self.waitables(), 0.1)
        return self._answers.pop(awaited, None)

    def waitables(self) -> list[Any]:
        return self._link.waitables()

    def _listen(self) -> None:
        """Takes in the follower's messages, and closes the link if the follower is overdue."""
        while (message := self._link.receive()) is not None:
            self._heard_at = time.monotonic()
            if isinstance(message, Answer):
                if self._deadlines.pop(message.id, None) and message.value is not None:
                    self._answers[message.id] = message.value
            elif isinstance(message, Event) and message.process in self.events:
                self.events[message.process].append(message.event)
        silent_by = self._heard_at + links.SILENCE_SECONDS
        if time.monotonic() > min([silent_by, *self._deadlines.values()]):
            self._link.close()


class Leader:
    """Rank 0's launched process, which reaches the other ranks through its followers."""

    # A follower ends when its link closes, which must not happen before this process has ended.
    _kept_until_exit: list[links.Link] = []  # noqa: RUF012

    def __init__(self, launch: TorchrunLaunch, seconds: float, folder: Path) -> None:
        """Waits up to `seconds` for all the followers to connect."""
        self._launch = launch
        self._numbers = itertools.count()
        self._shared_root = folder
        """The folder in which the ranks of this host find their `shared_dir`."""
        self._followers: dict[int, RemoteHost] = {}
        self._address = links.LOOPBACK
        """This host's address on the interface that reaches the other hosts."""
        try:
            for link in handshake.accept(launch, seconds):
                self._kept_until_exit.append(link)
                # A request may wait behind the start of a fork server, and then that of a rank.
                follower = RemoteHost(link, 2 * seconds + _ANSWER_SECONDS)
                self._followers[follower.position.rank] = follower
                self._address = link.own_address
        except (OSError, EOFError, RuntimeError) as error:
            came = f"{len(self._followers) + 1} of torchrun's {launch.size} processes came"
            raise StartError(f"only {came} within {seconds:g} s ({error}). {SAME_TESTS}") from None
        self.cluster = Cluster((launch.position, *(f.position for f in self._followers.values())))

    def welcome(self, seed: int, options: object) -> None:
        """Sends each follower the run's seed and options, and the folder that its host shares.

        The ranks of each host share the folder of one launched process on that host.
        """
        shared = {self._launch.position.host: str(self._shared_root)}
        for follower in self._followers.values():
            folder = shared.setdefault(follower.position.host, follower.folder)
            follower.tell("welcome", folder, seed, options)

    def make_workspace(self, maker: WorkspaceMaker) -> Workspace:
        workspace = maker.make(interface=links.interface_of(self._address))
        return for_host(workspace, 0, shared_root=self._shared_root)

    @functools.cached_property
    def store_address(self) -> tuple[str, int] | None:
        """Starts the TCP store that replaces the file store across hosts, and returns its address.

        On one host there is no such store, and the address is None.
        """
        if self._launch.is_one_host:
            return None
        import torch.distributed as dist

        host, server = self.listen()
        address = host, server.getsockname()[1]
        self._store = dist.TCPStore(
            *address, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return address

    def listen(self) -> tuple[str, socket.socket]:
        """Returns an address that every host can reach, and a new socket that listens there."""
        return self._address, handshake.listen(self._address)

    def lost(self) -> list[str]:
        """Returns the names of the followers that have been lost."""
        return [follower.name for follower in self._followers.values() if follower.is_lost]

    def close(self) -> None:
        """Dismisses the followers, and removes the folder that this host's ranks shared."""
        for follower in self._followers.values():
            follower.ask("dismiss")
        shutil.rmtree(self._shared_root, ignore_errors=True)

    def start_remote(self, size: int, rank: int, seat: Seat) -> RankProcess:
        """Begins to start one rank of a world, under the follower that the rank belongs to."""
        position = self.cluster.positions_for(size)[rank]
        return RemoteRank(self._followers[position.rank], next(self._numbers), seat)


class _Remote:
    """A proxy for an object in a follower, whose methods run in that follower.

    If the follower is lost or answers None, a method returns its entry in `defaults`, or else an
    empty string.
    """

    def __init__(self, follower: RemoteHost, process: int, path: str, **defaults: object) -> None:
        self._follower = follower
        self._process = process
        self._path = path
        self._defaults = defaults

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = self._follower.ask("invoke", self._process, self._path + name, args, kwargs)
            return self._defaults.get(name, "") if value is None else value

        return call


class RemoteRank:
    """A rank that a follower supervises."""

    def __init__(self, follower: RemoteHost, number: int, seat: Seat) -> None:
        self._follower = follower
        self._number = number
        self._process = _Remote(follower, number, "")
        self._exited: Exited | None = None
        self._events = collections.deque[Message]()
        follower.events[number] = self._events
        files: Any = _Remote(follower, number, "files.")
        files.trace = _Remote(follower, number, "files.trace.", read=Batch(), status=Status())
        self.files = files
        self.started = seat.kind == "script"
        follower.tell("start", number, seat)

    def send(self, order: Order) -> None:
        self._follower.tell("invoke", self._number, "send", (order,), {})

    def receive(self) -> Message | None:
        is_lost = self._follower.is_lost
        if self._events:
            event = self._events.popleft()
            if isinstance(event, Exited):
                self._exited = event
            return event
        if is_lost and self._exited is None:
            self._exited = Exited(None, f"the connection to {self._follower.name} broke")
        return self._exited

    def waitables(self) -> Sequence[Any]:
        # Events that were queued during the wait for an answer would not wake the caller.
        return [] if self._events else self._follower.waitables()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.close()
        self._follower.events.pop(self._number, None)
