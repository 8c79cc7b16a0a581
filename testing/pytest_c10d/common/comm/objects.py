"""Tests of the functions that communicate pickled objects."""

import inspect
import random
from collections.abc import Callable
from typing import Any

import pytest
import torch.distributed as dist

from ... import World
from .kit.party import Party, subgroups

# Such a function takes "src" or "dst" and a rank of the group, and returns the arguments that name
# that rank.
_Naming = Callable[[str, int], dict[str, Any]]


def _object(rank: int, index: int = 0) -> object:
    """Returns an object to send. The objects' pickles vary from a few bytes to 100 KiB."""
    length = (0, 100_003, 257, 9)[(rank + index) % 4]
    return {"rank": rank, "index": index, "bytes": random.Random(rank).randbytes(length)}


def _expect(what: str, got: list[Any], wanted: list[Any]) -> None:
    __tracebackhide__ = True
    for index, (one, right) in enumerate(zip(got, wanted, strict=True)):
        if one != right:
            raise AssertionError(
                f"{what} on rank {dist.get_rank()}: first wrong index {index}: "
                f"got {one!r:.100}, wanted {right!r:.100}"
            )


def _all_gather_object(party: Party, root: int, naming: _Naming) -> None:
    got: list[Any] = [None] * party.size
    dist.all_gather_object(got, _object(party.rank, root), party.group)
    _expect("all_gather_object", got, [_object(rank, root) for rank in range(party.size)])


def _gather_object(party: Party, root: int, naming: _Naming) -> None:
    got = [None] * party.size if party.rank == root else None
    dist.gather_object(_object(party.rank, root), got, group=party.group, **naming("dst", root))
    if got is not None:
        _expect(f"gather_object to {root}", got, [_object(r, root) for r in range(party.size)])


def _broadcast_object_list(party: Party, root: int, naming: _Naming) -> None:
    got = [_object(party.rank, index) for index in range(3)]
    dist.broadcast_object_list(got, group=party.group, **naming("src", root))
    _expect(f"broadcast_object_list from {root}", got, [_object(root, i) for i in range(3)])


def _scatter_object_list(party: Party, root: int, naming: _Naming) -> None:
    got: list[Any] = [None]
    sent = [_object(root, to) for to in range(party.size)] if party.rank == root else None
    dist.scatter_object_list(got, sent, group=party.group, **naming("src", root))
    _expect(f"scatter_object_list from {root}", got, [_object(root, party.rank)])


def _send_object_list(party: Party, root: int, naming: _Naming) -> None:
    target = (root + 1) % party.size
    got = [_object(party.rank, index) for index in range(2)]
    if party.rank == root:
        dist.send_object_list(got, group=party.group, **naming("dst", target))
    elif party.rank == target:
        sender = dist.recv_object_list(got, group=party.group, **naming("src", root))
        _expect("the sender that recv_object_list returns", [sender], [party.members[root]])
    owner = root if party.rank == target else party.rank
    _expect(f"recv_object_list from {root}", got, [_object(owner, index) for index in range(2)])


# Each entry has a function's check, and the operations that torch builds the function from.
_FUNCTIONS = {
    "all_gather_object": (_all_gather_object, ["all_gather"]),
    "gather_object": (_gather_object, ["all_gather", "gather"]),
    "broadcast_object_list": (_broadcast_object_list, ["broadcast"]),
    "scatter_object_list": (_scatter_object_list, ["broadcast", "scatter"]),
    "send_object_list-recv_object_list": (_send_object_list, ["send", "recv"]),
}
_each_function = pytest.mark.parametrize(
    "function",
    [
        pytest.param(name, marks=pytest.mark.c10d_needs("objects", "uint8", "int64", *operations))
        for name, (_, operations) in _FUNCTIONS.items()
    ],
)


class ObjectTests:
    """Tests of collectives and transfers of Python objects."""

    @pytest.mark.ranks(3, isolation="none")
    @_each_function
    def test_objects(self, world: World, function: str) -> None:
        """Objects of very different sizes reach the right ranks, in order, from every root."""
        _check(Party(world), function)

    @pytest.mark.ranks(3, isolation="none")
    @pytest.mark.c10d_needs("subgroups")
    @_each_function
    def test_objects_in_subgroup(self, world: World, function: str) -> None:
        """Objects reach the right ranks in a group without rank 0.

        A root may be named by its global rank or by its group rank.
        """
        for party in subgroups(world, (1, 2)):
            _check(party, function)
        Party(world).share()


def _check(party: Party, function: str) -> None:
    """Checks the function from every root, named first by global rank and then by group rank."""
    __tracebackhide__ = True
    check = _FUNCTIONS[function][0]
    others: dict[str, Any] = {}
    if function.startswith(("broadcast", "send")):
        others["device"] = party.world.device
    can_batch = "use_batch" in inspect.signature(dist.send_object_list).parameters
    if function.startswith("send") and can_batch:
        others["use_batch"] = party.world.backend.supports("batch_isend_irecv")
    for root in range(party.size):
        check(party, root, lambda keyword, rank: {keyword: party.members[rank]})
        check(party, root, lambda keyword, rank: {f"group_{keyword}": rank, **others})
