"""Tests that run the calls which `kit/rows.py` chooses to cover pairs of argument values."""

import itertools
from collections.abc import Iterator

import pytest

from ... import World
from .kit.call import COALESCED, OPERATIONS, TRANSFERS, UNEVEN, Call
from .kit.marks import each, needing, reusing_ranks
from .kit.party import Party, subgroups
from .kit.rows import calls_for
from .kit.scope import scope_of
from .repeats import check_with_each_change

_SECONDS = 120
_ALL_KNOWN = "each of its calls would meet the known failure of another test"
_LAYOUTS = ("transposed", "channels_last", "gaps")
# A world also tries the smaller sizes, in subgroups, down to the size of the world before it.
_WORLDS = (2, 4, 8)
_FEW_WORLDS = (2, 8)
_few_worlds = pytest.mark.ranks(*_FEW_WORLDS, timeout=_SECONDS)


class PairTests:
    """Tests that try every two values of an operation's arguments together.

    A failure names the whole call.
    """

    @pytest.mark.ranks(*_WORLDS, timeout=_SECONDS)
    @each(OPERATIONS)
    def test_pairs(self, world: World, request: pytest.FixtureRequest, operation: str) -> None:
        """A call is right for every pair of values of its arguments.

        The arguments are the dtype, reduce op, size, offset, root, world size, `async_op` and the
        length of a batch.
        """
        _check_rows(world, request, _WORLDS, operation)

    @_few_worlds
    @each(UNEVEN, "uneven")
    def test_pairs_with_uneven_pieces(
        self, world: World, request: pytest.FixtureRequest, operation: str
    ) -> None:
        """Pieces of different lengths are right with each value of the other arguments."""
        _check_rows(world, request, _FEW_WORLDS, operation, uneven=True)

    @_few_worlds
    @pytest.mark.parametrize(
        ("operation", "form"),
        [
            pytest.param(name, form, marks=[needing(name, form), *reusing_ranks(name)])
            for form, operations in COALESCED.items()
            for name in operations
        ],
    )
    def test_pairs_with_coalescing(
        self, world: World, request: pytest.FixtureRequest, operation: str, form: str
    ) -> None:
        """From 1 to 1,000 calls are right when torch's coalescing manager issues them as one.

        The batches are tried with each value of the other arguments.
        """
        _check_rows(world, request, _FEW_WORLDS, operation, coalescing=form)

    @pytest.mark.ranks(timeout=_SECONDS)
    @pytest.mark.parametrize("layout", _LAYOUTS)
    @each(OPERATIONS)
    def test_pairs_with_layout(
        self, world: World, request: pytest.FixtureRequest, operation: str, layout: str
    ) -> None:
        """A non-contiguous tensor is right or refused, with each value of the other arguments."""
        if not _calls(Party(world), request, operation, layout=layout):
            pytest.skip(_ALL_KNOWN)
        for party in _parties(world, _FEW_WORLDS):
            if not _check_layout(party, _calls(party, request, operation, layout=layout)):
                return

    @pytest.mark.ranks(_FEW_WORLDS[-1], timeout=_SECONDS)
    @each(OPERATIONS)
    def test_pairs_of_layout_and_world_size(
        self, world: World, request: pytest.FixtureRequest, operation: str
    ) -> None:
        """A non-contiguous tensor is right or is refused in groups of three to eight ranks."""
        for party, layout in itertools.product(_parties(world, _FEW_WORLDS), _LAYOUTS):
            if not _check_layout(party, _calls(party, request, operation, layout=layout)):
                return

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_repeated_with_one_change(
        self, world: World, request: pytest.FixtureRequest, operation: str
    ) -> None:
        """A call is right after a call that differs only in dtype, shape, op, root or waiting."""
        check_with_each_change(world, scope_of(world.backend, request.node), operation)


def _parties(world: World, worlds: tuple[int, ...]) -> Iterator[Party]:
    """Yields the world's party, and then a party for each smaller group that has this rank.

    The smaller groups are made of the last ranks. Their sizes lie between this world's size and the
    next smaller size in `worlds`.
    """
    everyone = Party(world)
    yield everyone
    before = max(size for size in (0, *worlds) if size < world.size)
    if world.backend.supports("subgroups"):
        sizes = range(world.size - 1, before, -1)
        allowed = (size for size in sizes if size in (world.backend.world_sizes or sizes))
        yield from subgroups(world, *(everyone.members[-size:] for size in allowed))


def _calls(
    party: Party, request: pytest.FixtureRequest, operation: str, **twist: object
) -> list[Call]:
    return calls_for(scope_of(party.world.backend, request.node), operation, party.size, **twist)


def _check_rows(
    world: World,
    request: pytest.FixtureRequest,
    worlds: tuple[int, ...],
    operation: str,
    **twist: object,
) -> None:
    """Makes and checks the operation's calls, in the world and in each smaller group."""
    __tracebackhide__ = True
    for party in _parties(world, worlds):
        calls = _calls(party, request, operation, **twist)
        if not calls and party.size == world.size:
            pytest.skip(_ALL_KNOWN)
        for call in calls:
            if error := _refusal_of(party, call):
                # A dtype or a reduce op that is refused by itself has a test of its own.
                plain = Call(operation, call.dtype, reduce_op=call.reduce_op)
                if plain == party.call(operation) or party.working([plain]):
                    raise error


def _check_layout(party: Party, calls: list[Call]) -> bool:
    """Checks that each call is right or is refused, and tells whether this rank can go on.

    A rank cannot go on after a refused batch, which may stay open for all of the rank's groups.
    """
    __tracebackhide__ = True
    for call in calls:
        if call.operation in ("send", "recv"):
            party.transfer_or_refuse(call)
        elif _refusal_of(party, call) and (call is calls[0] or call.operation in TRANSFERS):
            # The backend takes no such tensor at all, or has left half a batch posted.
            return call.operation not in TRANSFERS
    return True


def _refusal_of(party: Party, call: Call) -> Exception | None:
    """Makes the call, and returns the error if every member refuses it.

    Otherwise it checks the result, and returns None.
    """
    __tracebackhide__ = True
    exchange = party.prepare(call)

    def finish() -> None:
        __tracebackhide__ = True
        try:
            exchange.finish()
        except Exception as error:
            raise RuntimeError(f"{exchange} raised {error!r}") from error

    error = party.refusal(finish, in_step=False)
    if error:
        exchange.check_guards()
    else:
        exchange.check()
    return error
