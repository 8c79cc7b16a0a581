"""Keeps one rank away from calls that need it, and checks how the calls end on the other ranks."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import pytest

from ... import World
from ..blocking import BackgroundCall, check_not_early
from ..devices import select_device
from ..peers import PATIENCE, meet, share
from .stand_in import StandIn, stand_in

_TIME_TO_BLOCK = 0.1


@dataclasses.dataclass(frozen=True)
class Stall:
    """A set of calls that an absent rank holds up."""

    timeout: float
    """The number of seconds after which the calls must give up."""
    calls: Mapping[str, Callable[[], object]]
    """The calls that the ranks that are present make, all at once, by their descriptions."""
    made_up_later: bool = False
    """Whether the absent rank makes the calls afterwards, so that no work is left pending."""


Scenario = Callable[[World], Stall]
"""A function that runs on every rank, makes the groups and returns a `Stall`. It must pickle."""


def check_stall(world: World, scenario: Scenario, *, absent: int, dies: bool = False) -> None:
    """Checks that each of a scenario's calls raises when its timeout is over.

    The rank `absent` stays away from the calls. They must not raise early, unless that rank `dies`.
    If the backend has a watchdog that ends the process instead of raising, a child process takes
    each rank's place, and the child's death counts as the error.
    """
    __tracebackhide__ = True
    is_absent = world.rank == absent
    if is_absent and dies:
        # The result is kept alive, since it may hold the store that the other ranks connect to.
        _held = scenario(world)
        meet(world, "ready")
        time.sleep(_TIME_TO_BLOCK)
        world.die()
    staying = [rank for rank in range(world.size) if not (dies and rank == absent)]
    if world.backend.supports("timeout_errors"):
        stall = scenario(world)
        make_up = stall if is_absent and stall.made_up_later else None
        with _together(world, staying, make_up) as since:
            if not is_absent:
                _check_calls(world, stall, None if dies else since)
        return
    with stand_in(world, functools.partial(_take_part, scenario)) as child:
        timeout = child.receive()
        with _together(world, staying) as since:
            if not is_absent:
                _check_child(child, timeout, None if dies else since)


@contextlib.contextmanager
def _together(world: World, staying: list[int], make_up: Stall | None = None) -> Iterator[float]:
    """Starts and ends a block on all ranks together, and yields a time before any rank's call.

    Timeouts are measured from that time, since one rank's timeout may end another rank's call. No
    rank leaves before all have given up, since leaving would end their calls too. Then this rank
    makes the calls of `make_up`, if that is given.
    """
    since = time.monotonic()
    meet(world, "ready")
    try:
        yield since
    finally:
        share(world, "given up", among=staying)
        if make_up:
            # Whether these calls succeed after a timeout is up to the backend.
            for call in _start_calls(world, make_up):
                call.ends_within(PATIENCE)
        share(world, "over", among=staying)


def _start_calls(world: World, stall: Stall) -> list[BackgroundCall[object]]:
    def on_device(function: Callable[[], object]) -> object:
        select_device(world)
        return function()

    return [
        BackgroundCall(what, functools.partial(on_device, one)) for what, one in stall.calls.items()
    ]


def _check_calls(world: World, stall: Stall, since: float | None) -> None:
    """Makes the calls and checks that each raises. With `since`, none may raise early."""
    __tracebackhide__ = True
    for call in _start_calls(world, stall):
        if since is None:
            call.error(stall.timeout)
        else:
            call.times_out(stall.timeout, since=since)


def _take_part(scenario: Scenario, world: World, pipe: "Connection[Any, Any]") -> None:
    """Runs a scenario and checks its calls, in the child process that stands in for a rank."""
    stall = scenario(world)
    pipe.send(stall.timeout)
    _check_calls(world, stall, pipe.recv())
    pipe.send("raised")


def _check_child(child: StandIn, timeout: float, since: float | None) -> None:
    """Has the child make its calls, and checks that they raise or that the watchdog ends it."""
    __tracebackhide__ = True
    child.pipe.send(since)
    try:
        child.receive()
    except EOFError as death:
        if child.process.exitcode == 0:
            pytest.fail("the watchdog ended the process with status 0, as if all were well")
        if since is not None:
            check_not_early("the watchdog", str(death), time.monotonic() - since, timeout)
