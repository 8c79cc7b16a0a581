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
    invocation = workspace.invocation._replace(**changes)
    return replace(workspace, position=position, invocation=invocation)


class RemoteHost:
    """The leader's end of the link to a follower, which has `seconds` for each request."""

    def __init__(self, link: links.Link, seconds: float) -> None:
        self._link, self._seconds = link, seconds
        hello: Hello = link.connection.recv()
        self.position, self.folder = hello.position, hello.folder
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
        request = Request(next(self._ids), action, args)
        self._deadlines[request.id] = time.monotonic() + self._seconds
        self._link.send(request)
        return request.id

    def ask(self, action: Action, *args: Any) -> Any:
        """The answer, or None if the follower is lost."""
        awaited = self.tell(action, *args)
        while not self.is_lost and awaited in self._deadlines:
            wait(self.waitables(), 0.1)
        return self._answers.pop(awaited, None)

    def waitables(self) -> list[Any]:
        return self._link.waitables()

    def _listen(self) -> None:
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

    # Followers end when their links close, which must not be before this process has.
    _kept_until_exit: list[links.Link] = []  # noqa: RUF012

    def __init__(self, launch: TorchrunLaunch, seconds: float, folder: Path) -> None:
        self._launch = launch
        self._numbers = itertools.count()
        self._shared_root = folder
        """Where the ranks of this host find their `shared_dir`."""
        self._followers: dict[int, RemoteHost] = {}
        self._address = links.LOOPBACK
        """This host's, on the interface that reaches the others."""
        try:
            for link in handshake.accept(launch, seconds):
                self._kept_until_exit.append(link)
                # Starting a rank may take a server's start and its own, and holds up the rest.
                follower = RemoteHost(link, 2 * seconds + _ANSWER_SECONDS)
                self._followers[follower.position.rank] = follower
                self._address = link.own_address
        except (OSError, EOFError, RuntimeError) as error:
            came = f"{len(self._followers) + 1} of torchrun's {launch.size} processes came"
            raise StartError(f"only {came} within {seconds:g} s ({error}). {SAME_TESTS}") from None
        self.cluster = Cluster((launch.position, *(f.position for f in self._followers.values())))

    def welcome(self, seed: int, options: object) -> None:
        """Each host's ranks share the folder of one of its processes."""
        shared = {self._launch.position.host: str(self._shared_root)}
        for follower in self._followers.values():
            folder = shared.setdefault(follower.position.host, follower.folder)
            follower.tell("welcome", folder, seed, options)

    def make_workspace(self, maker: WorkspaceMaker) -> Workspace:
        workspace = maker.make(interface=links.interface_of(self._address))
        return for_host(workspace, 0, shared_root=self._shared_root)

    @functools.cached_property
    def store_address(self) -> tuple[str, int] | None:
        """The address of a TCP store, which replaces the file store across hosts."""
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
        """A new socket that every host can reach, and the address to reach it by."""
        return self._address, handshake.listen(self._address)

    def lost(self) -> list[str]:
        return [follower.name for follower in self._followers.values() if follower.is_lost]

    def close(self) -> None:
        for follower in self._followers.values():
            follower.ask("dismiss")
        shutil.rmtree(self._shared_root, ignore_errors=True)

    def start_remote(self, size: int, rank: int, seat: Seat) -> RankProcess:
        """Begins to start one rank of a world, under the launched process that is to have it."""
        position = self.cluster.positions_for(size)[rank]
        return RemoteRank(self._followers[position.rank], next(self._numbers), seat)


class _Remote:
    """Stands for an object in a follower. If that is lost, methods return the defaults given."""

    def __init__(self, follower: RemoteHost, process: int, path: str, **nothing: Any) -> None:
        self._follower, self._process, self._path, self._nothing = follower, process, path, nothing

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = self._follower.ask("invoke", self._process, self._path + name, args, kwargs)
            return self._nothing.get(name, "") if value is None else value

        return call


class RemoteRank:
    """A rank that a follower supervises."""

    def __init__(self, follower: RemoteHost, number: int, seat: Seat) -> None:
        self._follower, self._number = follower, number
        self._process = _Remote(follower, number, "")
        self._exited: Exited | None = None
        self._events = follower.events[number] = collections.deque[Message]()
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
            self._exited = event if isinstance(event, Exited) else self._exited
            return event
        if is_lost and self._exited is None:
            self._exited = Exited(None, f"the connection to {self._follower.name} broke")
        return self._exited

    def waitables(self) -> Sequence[Any]:
        # Events that came while we waited for an answer will wake nobody.
        return [] if self._events else self._follower.waitables()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.close()
        self._follower.events.pop(self._number, None)
