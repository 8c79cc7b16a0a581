"""Tests of nearly equal calls that follow each other in the same tensors."""

from collections.abc import Iterable, Iterator

import pytest
import torch

from ... import World
from .kit.call import OPERATIONS, REDUCTIONS, ROOTED, UNEVEN, Call
from .kit.exchange import Exchange
from .kit.marks import each, needing, selected_by
from .kit.party import Party, subgroups
from .kit.rows import uneven_rows
from .kit.scope import Scope


class RepeatTests:
    """Tests that a backend does not serve a call with the cached plan of a nearly equal call."""

    @selected_by(["all_to_all_single"])
    @pytest.mark.ranks(3, isolation="none")
    @needing("all_to_all_single", "uneven")
    def test_repeated_with_other_splits(self, world: World) -> None:
        """A repeated call is right when its tensors keep their shapes but are split differently."""
        party = Party(world)
        tables = [
            tuple(tuple(rows[(way * s + t) % 3] for t in range(3)) for s in range(3))
            for rows, way in [((2, 4, 6), 1), ((4, 4, 4), 1), ((0, 6, 6), 2), ((2, 4, 6), 2)]
        ]
        calls = [party.call("all_to_all_single", shape=(6, 5), rows=rows) for rows in tables]
        even = party.call("all_to_all_single", shape=(4, 5))
        _check_in_the_same_tensors((party, call) for call in (*calls, even, calls[0]))

    @pytest.mark.ranks(3)
    @each(OPERATIONS, "subgroups")
    def test_repeated_in_another_group(self, world: World, operation: str) -> None:
        """A repeated call is right when only its group changes.

        The new group has the same ranks, or has this rank in another place.
        """
        parties = subgroups(world, (0, 1), (1, 2), (0, 1), (0, 2))
        _check_in_the_same_tensors(
            (party, party.call(operation, root=1)) for party in (*parties, *parties)
        )
        Party(world).share()


def check_with_each_change(world: World, scope: Scope, operation: str) -> None:
    """Alternates a call with each of its variants, all in the same tensors, and checks each."""
    __tracebackhide__ = True
    party = Party(world)
    first = party.call(operation, shape=(4, 24), root=1)
    party.check(first)
    changes = (call for call in _changes_of(first, party.size) if scope.allows(call, party.size))
    calls = (call for changed in party.working(changes) for call in (first, changed))
    _check_in_the_same_tensors((party, call) for call in (*calls, first))


def _check_in_the_same_tensors(calls: Iterable[tuple[Party, Call]]) -> None:
    """Makes and checks each call in the tensors of the call before it."""
    __tracebackhide__ = True
    previous: Exchange | None = None
    for party, call in calls:
        # Each call gets other values, from a count that all members of the group have in common.
        exchange = party.prepare(call.but(seed=next(party.turns)))
        if previous:
            exchange.move_into(previous)
        exchange.finish()
        exchange.check()
        previous = exchange


def _changes_of(call: Call, size: int) -> Iterator[Call]:
    """Yields variants of the call that each differ from it in one respect."""
    for dtype in ("int32", "float32", "float16", "bfloat16", "float64"):
        if dtype != call.dtype:
            yield call.but(dtype=dtype)
    # This variant has as many bytes, in elements of half the width.
    if getattr(torch, call.dtype).itemsize == 4:
        yield call.but(dtype="float16", shape=(4, 48))
    yield from (call.but(shape=shape) for shape in ((4, 25), (4, 12), (24, 4)))
    yield call.but(async_op=True)
    yield call.but(inputs="unaligned", outputs="unaligned")
    if call.operation in REDUCTIONS:
        yield from (call.but(reduce_op=name) for name in ("MAX", "AVG", "PRODUCT"))
    if call.operation in ROOTED:
        yield call.but(root=0)
        yield call.but(root=2)
    if call.operation in UNEVEN:
        yield from (call.but(rows=uneven_rows(call.operation, size, turn)) for turn in (0, 1))
