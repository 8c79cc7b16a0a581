"""Tests of sequences of calls."""

import itertools
import random

import pytest

from ... import World
from .kit.call import COLLECTIVES, OPERATIONS, Call
from .kit.marks import each, selected_by
from .kit.party import Party

_MOST_USED = ("all_reduce", "broadcast", "all_gather", "reduce", "gather", "scatter", "send")


class SequenceTests:
    """Tests of many calls in a row, and of many calls in flight together."""

    @each(OPERATIONS)
    def test_long_sequence(self, world: World, operation: str) -> None:
        """Each of many hundred calls in a row gets its own result.

        In a failure's message, the first index of the wrong element is the number of the call.
        """
        party = Party(world)
        party.check(party.call(operation))
        runs = [(1030, True), (130, False)] if operation in _MOST_USED else [(260, True)]
        for repeats, async_op in runs:
            call = party.call(operation, shape=(3,), root=int(async_op), async_op=async_op)
            exchange = party.prepare(call.but(repeats=repeats))
            for repeat in range(repeats):
                exchange.start(repeat)
            exchange.wait()
            exchange.check()

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_waits_in_any_order(self, world: World, operation: str) -> None:
        """Calls in flight are paired by the order of their start, not by size or order of waits."""
        party = Party(world)
        party.check(party.call(operation))
        exchanges = [
            party.prepare(party.call(operation, shape=(length,), async_op=True, root=1, seed=seed))
            for seed, length in enumerate([70001, 5, 5, 1, 9001, 5, 70001])
        ]
        party.let_be_late(1)
        for exchange in exchanges:
            exchange.start()
        order_of_waits = exchanges if party.rank == 2 else exchanges[::-1]
        for exchange in order_of_waits:
            exchange.wait()
            exchange.check()

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_reused_tensors(self, world: World, operation: str) -> None:
        """A call reads and writes its tensors afresh, even if the last call used those tensors."""
        party = Party(world)
        previous = party.check(party.call(operation, root=1))
        for seed in range(1, 4):
            exchange = party.prepare(previous.call.but(seed=seed))
            exchange.move_into(previous)
            exchange.finish()
            exchange.check()
            previous = exchange

    @selected_by(COLLECTIVES)
    @pytest.mark.ranks(3, isolation="none")
    def test_mixed_sequence(self, world: World) -> None:
        """Different collectives in flight together do not mix, even if some of them block."""
        party = Party(world)
        shuffler = random.Random(0)
        variants = [party.call("all_reduce", reduce_op="MAX"), Call("all_reduce", "int64")]
        calls = party.working([*map(party.call, COLLECTIVES), *variants])
        if not calls:
            party.end_unsupported("collective")
        pairs = list(itertools.permutations(calls, 2))
        shuffler.shuffle(pairs)
        exchanges = [
            party.prepare(
                call.but(
                    shape=(shuffler.choice([1, 6, 6, 301]),),
                    root=shuffler.randrange(party.size),
                    async_op=seed < len(calls) or shuffler.random() < 0.8,
                    seed=seed,
                )
            )
            for seed, call in enumerate([*calls, *itertools.chain(*pairs[:40])])
        ]
        party.let_be_late(1)
        for exchange in exchanges:
            exchange.start()
        for exchange in exchanges:
            exchange.wait()
            exchange.check()
