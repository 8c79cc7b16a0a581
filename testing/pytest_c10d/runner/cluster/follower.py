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
from .leader import for_host, host_folder
from .messages import Answer, Ask, Command, Event, Hello, Learn, Start, WarmUp, Welcome

_TICK = 0.05


def follow(config: pytest.Config, launch: Launch) -> int:
    """Serve until the leader's process has ended, and return the status to exit with.

    That is 0 if the leader said goodbye: any other makes torchrun end the leader too, before it
    has reported.
    """
    try:
        settings = options.read(config)
    except pytest.UsageError:
        # The leader has the same arguments, and says what is wrong with them.
        return 0
    config.stash[options.SETTINGS] = settings
    link = links.connect(launch, settings.start_timeout)
    link.send(Hello(launch.seat, socket.gethostname()))
    threading.Thread(target=_beat, args=(link,), daemon=True).start()
    follower = _Follower(config, launch, link)
    try:
        follower.serve()
    finally:
        follower.close()
    if not follower.was_dismissed:
        print(f"c10d: lost the process of rank 0 at {launch.master_address}", file=sys.stderr)
    return 0 if follower.was_dismissed else 1


def _beat(link: links.Link) -> None:
    while link.is_open:
        link.send(links.HEARTBEAT)
        time.sleep(1)


class _Follower:
    _welcome: Welcome

    def __init__(self, config: pytest.Config, launch: Launch, link: links.Link) -> None:
        self._launch = launch
        self._link = link
        self._maker = SiteMaker(config)
        self._launchers = LocalLaunchers(config.stash[options.SETTINGS], self._make_site)
        self._ranks: dict[int, tuple[RankProcess, Environment]] = {}
        self._watched: set[int] = set()
        self._folders: list[Path] = []
        self.was_dismissed = False

    def serve(self) -> None:
        while self._link.is_open:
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

    def close(self) -> None:
        self._launchers.close()
        self._watched.clear()
        while self._ranks:
            self._ranks.popitem()[1][0].close()
        for folder in self._folders:
            # What is still there was named in a report, as the whole of a long output.
            if not any(folder.glob("rank-*.std*")) or not self.was_dismissed:
                shutil.rmtree(folder, ignore_errors=True)

    def _handle(self, message: object) -> None:
        if isinstance(message, Welcome):
            self._welcome = message
        elif isinstance(message, WarmUp):
            self._launchers.warm_up()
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
            self.close()
            self._link.send(Answer(None))

    def _start(self, message: Start) -> None:
        in_use = [env for _, env in self._ranks.values()]
        try:
            [rank] = self._launchers.launcher(message.env, in_use).start(1)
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
