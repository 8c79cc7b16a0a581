"""The launched process of rank 0: it picks the tests, and reaches ranks through its followers."""

import collections
import dataclasses
import functools
import itertools
import secrets
import shutil
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ...diagnosis.records import Status
from ...diagnosis.ring import News
from ...errors import StartError
from ...torchrun import Cluster, Launch, Seat
from ..launch.base import Environment, Launcher, RankProcess
from ..launch.worker import Site
from ..records import Exited, Order, Report
from ..site import SiteMaker
from . import link as links
from .messages import Answer, Ask, Command, Event, Finish, Hello, Learn, Start, WarmUp, Welcome

SAME_TESTS = "Every launched process must select the same tests."


def host_folder(run_id: str, seat: Seat) -> Path:
    """Where the ranks of one host find their `shared_dir`."""
    folder = Path(tempfile.gettempdir(), f"c10d-{run_id}-{seat.host}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def for_host(site: Site, shared_root: Path, **changes: Any) -> Site:
    changes |= {"shared_root": shared_root, "under_torchrun": True}
    return dataclasses.replace(site, invocation=dataclasses.replace(site.invocation, **changes))


class Follower:
    """The leader's end of a link."""

    def __init__(self, link: links.Link) -> None:
        self._link = link
        hello: Hello = link.connection.recv()
        self.seat = hello.seat
        self.name = f"{hello.host_name} (torchrun rank {hello.seat.rank})"
        self.events: dict[int, collections.deque[Report | Exited]] = {}
        self._answers: list[Answer] = []
        self._heard_at = time.monotonic()

    @property
    def is_lost(self) -> bool:
        self.listen()
        return not self._link.is_open

    def tell(self, message: object) -> None:
        self._link.send(message)

    def ask(self, message: object) -> Any:
        self.tell(message)
        while not self.is_lost and not self._answers:
            wait(self.waitables(), 1)
        return self._answers.pop().value if self._answers else None

    def waitables(self) -> list[Any]:
        return self._link.waitables()

    def listen(self) -> None:
        while (message := self._link.receive()) is not None:
            self._heard_at = time.monotonic()
            if isinstance(message, Answer):
                self._answers.append(message)
            elif isinstance(message, Event) and message.process in self.events:
                self.events[message.process].append(message.event)
        if time.monotonic() - self._heard_at > links.SILENCE_SECONDS:
            self._link.close()


class Leader:
    # Followers end when their links close, which must not be before this process has.
    _kept_until_exit: list[links.Link] = []  # noqa: RUF012

    def __init__(self, launch: Launch, seconds: float) -> None:
        self._launch = launch
        self._numbers = itertools.count()
        self.run_id = secrets.token_hex(4)
        self._followers: dict[int, Follower] = {}
        self.interface = links.interface_of("127.0.0.1")
        """The network interface that reaches the other hosts."""
        try:
            for link in links.accept(launch, seconds):
                self._kept_until_exit.append(link)
                follower = Follower(link)
                self._followers[follower.seat.rank] = follower
                if follower.seat.host != launch.seat.host:
                    self.interface = links.interface_of(link.own_address)
        except (OSError, EOFError, RuntimeError) as error:
            came = f"{len(self._followers) + 1} of torchrun's {launch.size} processes came"
            raise StartError(f"only {came} within {seconds:g} s ({error}). {SAME_TESTS}") from None
        self.cluster = Cluster((launch.seat, *(one.seat for one in self._followers.values())))

    def welcome(self, seed: int, options: dict[str, Any]) -> None:
        for follower in self._followers.values():
            follower.tell(Welcome(self.run_id, seed, options))

    def make_site(self, maker: SiteMaker) -> Site:
        return for_host(maker.make(interface=self.interface), self.shared_root)

    def warm_up(self, env: Environment) -> None:
        for follower in self._followers.values():
            follower.tell(WarmUp(env))

    @functools.cached_property
    def shared_root(self) -> Path:
        return host_folder(self.run_id, self._launch.seat)

    @functools.cached_property
    def store_address(self) -> tuple[str, int]:
        """Of the store that stands in for the file store, since hosts share no files."""
        import torch.distributed as dist

        server = links.listen(self._launch)
        address = links.leader_address(self._launch), server.getsockname()[1]
        self._store = dist.TCPStore(
            *address, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return address

    def spread(self, local: Launcher, env: Environment) -> Launcher:
        return _Spread(self, local, env)

    def lost(self) -> list[str]:
        return [follower.name for follower in self._followers.values() if follower.is_lost]

    def finish(self, seconds: float) -> list[str]:
        """Have the followers' templates end their sessions. Gives what went wrong there."""
        answers = [one.ask(Finish(seconds)) for one in self._followers.values()]
        return [problem for answer in answers for problem in answer or ()]

    def close(self) -> None:
        for follower in self._followers.values():
            follower.ask(links.GOODBYE)
        shutil.rmtree(self.shared_root, ignore_errors=True)

    def start_remote(self, seat: Seat, env: Environment) -> RankProcess:
        return RemoteRank(self._followers[seat.rank], next(self._numbers), env)

    def teach(self, env: Environment, modules: Sequence[str]) -> None:
        for follower in self._followers.values():
            follower.tell(Learn(env, tuple(modules)))


class _Spread:
    """A launcher whose ranks are each under another launched process."""

    def __init__(self, leader: Leader, local: Launcher, env: Environment) -> None:
        self._leader = leader
        self._local = local
        self._env = env

    def start(self, count: int) -> list[RankProcess]:
        others = self._leader.cluster.seats_for(count)[1:]
        return [*self._local.start(1), *(self._leader.start_remote(s, self._env) for s in others)]

    def learn(self, modules: Sequence[str]) -> None:
        if modules:
            self._local.learn(modules)
            self._leader.teach(self._env, modules)

    def finish(self, seconds: float) -> None:
        """Each process finishes its own launchers."""

    def close(self) -> None:
        """Each process closes its own launchers."""


class _Remote:
    """Stands for an object in a follower. Once that is lost, its methods have nothing to give."""

    def __init__(self, follower: Follower, process: int, path: str, **nothing: Any) -> None:
        self._follower = follower
        self._process = process
        self._path = path
        self._nothing = nothing

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = self._follower.ask(Ask(self._process, self._path + name, args, kwargs))
            return self._nothing.get(name, "") if value is None else value

        return call


class RemoteRank:
    def __init__(self, follower: Follower, number: int, env: Environment) -> None:
        self._follower = follower
        self._number = number
        self._process = _Remote(follower, number, "")
        self._exited: Exited | None = None
        self._events = follower.events[number] = collections.deque[Report | Exited]()
        files: Any = _Remote(follower, number, "files.")
        files.trace = _Remote(follower, number, "files.trace.", news=News(), status=Status())
        self.files = files
        self.started = False
        follower.tell(Start(number, env))

    def send(self, command: Order) -> None:
        self._follower.tell(Command(self._number, command))

    def receive(self) -> Report | Exited | None:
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
