"""Tests of the basic promises that every operation makes."""

import itertools
import zlib

import pytest
import torch

from ... import World
from ..compare import as_bytes
from .kit.call import COLLECTIVES, OPERATIONS, TRANSFERS
from .kit.marks import each, selected_by
from .kit.party import Party

# Near these lengths, backends change algorithm, start a new chunk or overflow a counter.
_LENGTHS = (1, 2, 3, 4, 7, 12, 128, 255, 257, 1000, 1024, 4096, 4099, 32767, 65536, 65537)
_WIDTHS = ("int64", "uint8", "float16")


class CollectiveTests:
    """Tests that each operation is right for any length, any root and any order of arrival."""

    @pytest.mark.ranks(1, 2, 3, 4)
    @each(COLLECTIVES)
    def test_collective(self, world: World, operation: str) -> None:
        """The result is right for every root and length. Inputs and nearby memory are unharmed."""
        _check_lengths(Party(world), operation)

    @pytest.mark.ranks(2, 3)
    @each(TRANSFERS)
    def test_transfer(self, world: World, operation: str) -> None:
        """Tensors of every length arrive unchanged between every pair of ranks."""
        _check_lengths(Party(world), operation)

    @selected_by(COLLECTIVES)
    @pytest.mark.ranks(7)
    def test_collectives_on_seven_ranks(self, world: World) -> None:
        """Collectives are right where a backend's trees and rings are deep, and not full."""
        party = Party(world)
        calls = party.working(party.call(name) for name in COLLECTIVES)
        if not calls:
            party.end_unsupported("collective")
        for call in calls:
            party.check(call.but(root=4, shape=(3,)))
            party.check(call.but(root=6, shape=(4099,), async_op=True))

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_empty(self, world: World, operation: str) -> None:
        """Tensors with no elements go through, and leave the next call undisturbed."""
        party = Party(world)
        for root, shape in enumerate([(0,), (0, 3), (2, 0)]):
            party.check(party.call(operation, root=root))
            party.check(party.call(operation, root=root, shape=shape, async_op=root == 1))
        party.check(party.call(operation, seed=1))

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_large(self, world: World, operation: str) -> None:
        """A tensor of a MiB or more arrives whole, be it a round number of chunks or not."""
        party = Party(world)
        party.check(party.call(operation, shape=(2**18,), root=2))
        dtype = party.dtypes(operation, ["float16"])[-1]
        party.check(party.call(operation, dtype=dtype, shape=(2**19 + 70001,), async_op=True))

    @each(OPERATIONS)
    def test_very_large(self, world: World, operation: str) -> None:
        """A tensor of over 4 MiB arrives whole.

        The tensor has over 16 MiB in the operations with which DistributedDataParallel sends that
        much.
        """
        party = Party(world)
        length = 2**22 if operation in ("all_reduce", "broadcast") else 2**20
        party.check(party.call(operation, shape=(length + 1,), root=1))

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_late_rank(self, world: World, operation: str) -> None:
        """When a call or its wait returns, outputs are final and inputs free, whoever is late."""
        party = Party(world)
        for async_op, late in itertools.product((False, True), range(party.size)):
            call = party.call(operation, root=1, async_op=async_op, seed=late)
            party.check(call.but(shape=(20011,)) if async_op == (late == 1) else call, late=late)

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_zeros(self, world: World, operation: str) -> None:
        """A rank whose input is all zeros takes part like any other."""
        party = Party(world)
        party.check(party.call(operation))
        for rank in range(party.size):
            party.check(party.call(operation, zeros_on=rank, root=1))

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_inference_mode(self, world: World, operation: str) -> None:
        """Tensors that were made in inference mode can be communicated in that mode."""
        party = Party(world)
        with torch.inference_mode():
            party.check(party.call(operation, root=1))
            party.check(party.call(operation, root=2, async_op=True))

    @pytest.mark.ranks(3, 4)
    @each(["all_reduce"])
    def test_same_bits_on_every_rank(self, world: World, operation: str) -> None:
        """The result of `all_reduce` is bitwise identical on all ranks, as torch documents."""
        party = Party(world)
        for length in (61, 40009):
            call = party.call(operation, shape=(length,))
            result = party.check(call).outputs[0].values()
            digests = party.share(f"{zlib.crc32(as_bytes(result).numpy().tobytes()):08x}")
            assert len(set(digests.values())) == 1, f"{call}: checksums by rank differ: {digests}"


def _check_lengths(party: Party, operation: str) -> None:
    """Checks the operation with each root, with many lengths, and in dtypes of several widths."""
    __tracebackhide__ = True
    usual, *others = party.dtypes(operation, _WIDTHS)
    for root, async_op in itertools.product(party.roots(operation), (False, True)):
        party.check(party.call(operation, root=root, async_op=async_op))
    lengths = [(length, usual) for length in _LENGTHS]
    lengths += itertools.product((1, 4099), others)
    for turn, (length, dtype) in enumerate(lengths):
        root = turn % party.size
        async_op = turn % 5 in (1, 3)
        party.check(
            party.call(operation, dtype=dtype, shape=(length,), root=root, async_op=async_op)
        )
