import itertools
from collections.abc import Iterator

import pytest
import torch

from ... import World
from .kit.call import COALESCED, OPERATIONS, REDUCTIONS, ROOTED, TRANSFERS, UNEVEN, Call
from .kit.marks import each, needing, reusing_ranks
from .kit.party import Party, subgroups
from .kit.rows import calls_for, uneven_rows
from .kit.scope import scope_of

_SECONDS = 120
_ALL_KNOWN = "each of its calls would meet the known failure of another test"
_LAYOUTS = ("transposed", "channels_last", "gaps")
# A world also tries the smaller sizes, in subgroups, down to the size of the world before it.
_WORLDS, _FEW_WORLDS = (2, 4, 8), (2, 8)
_few_worlds = pytest.mark.ranks(*_FEW_WORLDS, timeout=_SECONDS)


class PairTests:
    """Every two values of an operation's arguments, together. A failure names the whole call."""

    @pytest.mark.ranks(*_WORLDS, timeout=_SECONDS)
    @each(OPERATIONS)
    def test_pairs(self, world: World, request: pytest.FixtureRequest, operation: str) -> None:
        """Dtype, reduce op, size, offset, root, world size, async and a batch's length combine."""
        _check_rows(world, request, _WORLDS, operation)

    @_few_worlds
    @each(UNEVEN, "uneven")
    def test_pairs_with_uneven_pieces(
        self, world: World, request: pytest.FixtureRequest, operation: str
    ) -> None:
        """Pieces of different lengths go with each of those."""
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
        """So do 1 to 1,000 calls that torch's coalescing manager issues as one."""
        _check_rows(world, request, _FEW_WORLDS, operation, coalescing=form)

    @pytest.mark.ranks(timeout=_SECONDS)
    @pytest.mark.parametrize("layout", _LAYOUTS)
    @each(OPERATIONS)
    def test_pairs_with_layout(
        self, world: World, request: pytest.FixtureRequest, operation: str, layout: str
    ) -> None:
        """With each of all those, a tensor that is not contiguous is right or is refused."""
        if not _calls(Party(world), request, operation, layout=layout):
            pytest.skip(_ALL_KNOWN)
        for party in _parties(world, _FEW_WORLDS):
            _check_layout(party, _calls(party, request, operation, layout=layout))

    @pytest.mark.ranks(_FEW_WORLDS[-1], timeout=_SECONDS)
    @each(OPERATIONS)
    def test_pairs_of_layout_and_world_size(
        self, world: World, request: pytest.FixtureRequest, operation: str
    ) -> None:
        """So it is on three to eight ranks."""
        for party, layout in itertools.product(_parties(world, _FEW_WORLDS), _LAYOUTS):
            _check_layout(party, _calls(party, request, operation, layout=layout))

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_repeated_with_one_change(
        self, world: World, request: pytest.FixtureRequest, operation: str
    ) -> None:
        """A call is not served by what the backend has kept of the last, which was nearly equal."""
        party = Party(world)
        first = party.call(operation, shape=(4, 24), root=1)
        previous = party.check(first)
        scope = scope_of(world.backend, request.node)
        changes = (
            call for call in _changes_of(first, party.size) if scope.allows(call, party.size)
        )
        for changed in party.working(changes):
            for call in (first, changed):
                exchange = party.prepare(call.but(seed=previous.call.seed + 1))
                exchange.move_into(previous)
                exchange.finish()
                exchange.check()
                previous = exchange


def _parties(world: World, worlds: tuple[int, ...]) -> Iterator[Party]:
    """The world, then each smaller group that this rank is in. They are made of the last ranks."""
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


def _check_layout(party: Party, calls: list[Call]) -> None:
    __tracebackhide__ = True
    for call in calls:
        if call.operation in ("send", "recv"):
            party.transfer_or_refuse(call)
        elif _refusal_of(party, call) and (call is calls[0] or call.operation in TRANSFERS):
            # It takes no such tensor at all, or has left half a batch posted.
            return


def _refusal_of(party: Party, call: Call) -> Exception | None:
    """Judges the call, unless every member refuses it."""
    __tracebackhide__ = True
    exchange = party.prepare(call)

    def finish() -> None:
        __tracebackhide__ = True
        try:
            exchange.finish()
        except Exception as error:
            raise RuntimeError(f"{exchange} raised {error!r}") from error

    error = party.refusal(finish, in_step=False)
    exchange.check_guards() if error else exchange.check()
    return error


def _changes_of(call: Call, size: int) -> Iterator[Call]:
    for dtype in ("int32", "float32", "float16", "bfloat16", "float64"):
        if dtype != call.dtype:
            yield call.but(dtype=dtype)
    # As many bytes, in elements of half the width.
    if getattr(torch, call.dtype).itemsize == 4:
        yield call.but(dtype="float16", shape=(4, 48))
    yield from (call.but(shape=shape) for shape in ((4, 25), (4, 12), (24, 4)))
    yield from (call.but(async_op=True), call.but(inputs="unaligned", outputs="unaligned"))
    if call.operation in REDUCTIONS:
        yield from (call.but(reduce_op=name) for name in ("MAX", "AVG", "PRODUCT"))
    if call.operation in ROOTED:
        yield from (call.but(root=0), call.but(root=2))
    if call.operation in UNEVEN:
        yield from (call.but(rows=uneven_rows(call.operation, size, turn)) for turn in (0, 1))
