"""Runs a program on one rank, and compares each result with values that the rank computes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .... import World
from ...devices import select_device
from ..kit.exchange import Exchange
from ..kit.party import Party
from .step import Step


def run(world: World, steps: Sequence[Step]) -> None:
    """Makes the calls of a program, and checks each result."""
    __tracebackhide__ = True
    run_in_groups(world, steps, "")


def run_in_groups(world: World, steps: Sequence[Step], name: str) -> list[Party]:
    """Runs a program, and returns a party for each of its groups that has this rank.

    The world's party comes first. Each of a test's programs needs a `name` of its own.
    """
    __tracebackhide__ = True
    parties: dict[tuple[int, ...], Party] = {(): Party(world, name=name)}
    for members in dict.fromkeys(step.group for step in steps if step.group):
        group = world.new_group(members)
        if world.rank in members:
            parties[members] = Party(world, members, group, f"{name} subgroup")
    in_flight: list[Exchange] = []
    last: Exchange | None = None
    for step in steps:
        if step.buffers == "reused":
            _finish_all(in_flight)
        if party := parties.get(step.group):
            exchange = party.prepare(step.call)
            if step.buffers == "reused" and last:
                exchange.move_into(last)
            _start(world, exchange, step)
            if not step.call.async_op:
                exchange.check()
            else:
                in_flight.append(exchange)
                if step.buffers == "dropped" and not exchange.is_root:
                    exchange.drop_tensors()
            last = exchange
        if step.then != "go on":
            _finish_all(in_flight, backwards=step.then == "wait backwards")
    _finish_all(in_flight)
    # No rank may leave while a peer is still receiving its data.
    parties[()].share()
    return list(parties.values())


def _start(world: World, exchange: Exchange, step: Step) -> None:
    """Starts the step's call, on a new thread if the step asks for that."""
    __tracebackhide__ = True
    if not step.thread:
        exchange.start()
        return
    with ThreadPoolExecutor(1, "caller", select_device, (world,)) as thread:
        thread.submit(exchange.start).result()


def _finish_all(in_flight: list[Exchange], *, backwards: bool = False) -> None:
    """Waits for each call in flight, checks it, and takes it off the list."""
    __tracebackhide__ = True
    while in_flight:
        exchange = in_flight.pop(-1 if backwards else 0)
        exchange.wait()
        exchange.check()
