"""A launched process other than rank 0: it supervises one rank at a time, and reports nothing."""

import operator
import shutil
import socket
import sys
import tempfile
import threading
import time
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from ... import options
from ...errors import StartError
from ...torchrun import Launch
from ..launch.base import Environment, RankProcess
from ..launch.local import LocalLaunchers
from ..launch.worker import Site
from ..records import Exited
from ..site import SiteMaker
from . import link as links
from .leader import SAME_TESTS, for_host, host_folder
from .messages import Answer, Ask, Command, Event, Finish, Hello, Learn, Start, WarmUp, Welcome

_TICK = 0.05


def connect(config: pytest.Config, launch: Launch, maker: SiteMaker) -> "Follower":
    seconds = config.stash[options.SETTINGS].start_timeout
    try:
        link = links.connect(launch, seconds)
    except (OSError, EOFError, RuntimeError) as error:
        raise StartError(
            f"the process of rank 0 did not come within {seconds:g} s ({error}). {SAME_TESTS}"
        ) from None
    link.send(Hello(launch.seat, socket.gethostname()))
    threading.Thread(target=_beat, args=(link,), daemon=True).start()
    return Follower(config, launch, link, maker)


def _beat(link: links.Link) -> None:
    while link.is_open:
        link.send(links.HEARTBEAT)
        time.sleep(1)


class Follower:
    _welcome: Welcome

    def __init__(
        self, config: pytest.Config, launch: Launch, link: links.Link, maker: SiteMaker
    ) -> None:
        self._launch = launch
        self._link = link
        self._maker = maker
        self._launchers = LocalLaunchers(config.stash[options.SETTINGS], self._make_site)
        self._ranks: dict[int, tuple[RankProcess, Environment]] = {}
        self._watched: set[int] = set()
        self._folders: list[Path] = []
        self.was_dismissed = False

    def serve(self) -> None:
        """Until the leader says goodbye, or is lost."""
        try:
            self._relay()
        finally:
            self._close()

    def linger(self) -> int:
        """Wait until the leader's process has ended, and give the status to exit with.

        That is 0 after a goodbye: any other makes torchrun end the leader before it has reported.
        """
        if not self.was_dismissed:
            address = self._launch.master_address
            print(f"c10d: lost the process of rank 0 at {address}", file=sys.stderr)
            return 1
        self._link.send(Answer(None))
        while self._link.is_open:
            wait(self._link.waitables())
            self._link.receive()
        return 0

    def _relay(self) -> None:
        while self._link.is_open and not self.was_dismissed:
            each = [self._ranks[number][0].waitables() for number in self._watched]
            waitables = {id(one): one for several in each for one in several}.values()
            wait([*self._link.waitables(), *waitables], _TICK if all(each) else 0.002)
            while (message := self._link.receive()) is not None:
                self._handle(message)
            for number in list(self._watched):
                while number in self._watched and (event := self._ranks[number][0].receive()):
                    self._link.send(Event(number, event))
                    if isinstance(event, Exited):
                        self._watched.remove(number)

    def _close(self) -> None:
        self._launchers.close()
        self._watched.clear()
        while self._ranks:
            self._ranks.popitem()[1][0].close()
        for folder in self._folders:
            # What is still there was named in a report, as the whole of a long output.
            is_named = any(folder.glob("rank-*.std*")) or any(folder.glob("rank-*.exception"))
            if not (is_named and self.was_dismissed):
                shutil.rmtree(folder, ignore_errors=True)

    def _handle(self, message: object) -> None:
        if isinstance(message, Welcome):
            self._welcome = message
        elif isinstance(message, WarmUp):
            self._launchers.warm_up(message.env, self._in_use())
        elif isinstance(message, Finish):
            self._launchers.finish(message.seconds)
            self._link.send(Answer(self._launchers.problems.copy()))
            self._launchers.problems.clear()
        elif isinstance(message, Start):
            self._start(message)
        elif isinstance(message, Learn):
            self._launchers.learn(message.env, message.modules)
        elif isinstance(message, Command):
            if message.process in self._ranks:
                self._ranks[message.process][0].send(message.command)
        elif isinstance(message, Ask):
            self._link.send(Answer(self._answer(message)))
        elif message == links.GOODBYE:
            self.was_dismissed = True

    def _in_use(self) -> list[Environment]:
        return [env for _, env in self._ranks.values()]

    def _start(self, message: Start) -> None:
        try:
            [rank] = self._launchers.launcher(message.env, self._in_use()).start(1)
        except StartError as error:
            self._link.send(Event(message.process, Exited(None, str(error))))
            return
        self._ranks[message.process] = (rank, message.env)
        self._watched.add(message.process)

    def _answer(self, ask: Ask) -> object:
        if ask.process not in self._ranks:
            return None
        rank = self._ranks[ask.process][0]
        if ask.method == "close":
            self._watched.discard(ask.process)
        elif ask.method == "files.discard":
            del self._ranks[ask.process]
        return operator.attrgetter(ask.method)(rank)(*ask.args, **ask.kwargs)

    def _make_site(self) -> Site:
        welcome = self._welcome
        folder = Path(tempfile.mkdtemp(prefix="c10d-"))
        shared = host_folder(welcome.run_id, self._launch.seat)
        self._folders += [folder, shared]
        site = self._maker.make(folder, links.interface_of(self._link.own_address))
        return for_host(site, shared, seed=welcome.seed, options=welcome.options)
