"""Runs a program on one rank, and checks each result against the local model."""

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
    """Runs a program, and returns this rank's groups. Each of a test's programs has a `name`."""
    __tracebackhide__ = True
    parties = {(): Party(world, name=name)} | {
        members: Party(world, members, group, f"{name} subgroup")
        for members in dict.fromkeys(step.group for step in steps if step.group)
        for group in [world.new_group(members)]
        if world.rank in members
    }
    flying: list[Exchange] = []
    last: Exchange | None = None
    for step in steps:
        if step.buffers == "reused":
            _land(flying)
        if party := parties.get(step.group):
            exchange = party.prepare(step.call)
            if step.buffers == "reused" and last:
                exchange.move_into(last)
            _start(world, exchange, step)
            if not step.call.async_op:
                exchange.check()
            else:
                flying.append(exchange)
                if step.buffers == "dropped" and not exchange.is_root:
                    exchange.drop_tensors()
            last = exchange
        if step.then != "go on":
            _land(flying, backwards=step.then == "wait backwards")
    _land(flying)
    # Nobody leaves while a peer still takes its data.
    parties[()].share()
    return list(parties.values())


def _start(world: World, exchange: Exchange, step: Step) -> None:
    __tracebackhide__ = True
    if not step.thread:
        exchange.start()
        return
    with ThreadPoolExecutor(1, "caller", select_device, (world,)) as thread:
        thread.submit(exchange.start).result()


def _land(flying: list[Exchange], *, backwards: bool = False) -> None:
    __tracebackhide__ = True
    while flying:
        exchange = flying.pop(-1 if backwards else 0)
        exchange.wait()
        exchange.check()
