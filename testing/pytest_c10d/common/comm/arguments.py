"""Tests that a backend refuses bad arguments."""

from typing import Any

import pytest
import torch

from ... import World
from .. import compat
from ..guarded import Guarded
from .kit.marks import each
from .kit.party import Party

_LISTS = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
_SINGLE = ("all_gather_single", "reduce_scatter_single", "all_to_all_single")

_refusing = pytest.mark.ranks(diagnose=False, timeout=15)


class _Caller:
    """A maker of wrong calls, whose tensors have guard elements around them to show any damage."""

    def __init__(self, world: World, operation: str) -> None:
        self._party = Party(world)
        self._operation = operation
        self._party.check(self._party.call(operation))
        self._dtype = getattr(torch, self._party.call(operation).dtype)
        self._buffers: list[Guarded] = []

    def tensor(self, length: int = 4, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.ones(length, dtype=dtype or self._dtype)
        self._buffers.append(Guarded(values, self._party.world.device, salt=len(self._buffers)))
        return self._buffers[-1].tensor

    def tensors(self, count: int) -> list[torch.Tensor]:
        return [self.tensor() for _ in range(count)]

    def with_list(self, tensors: list[torch.Tensor] | None) -> list[Any]:
        """Returns the operation's arguments, with `tensors` as its list of one tensor per rank.

        Each rank names itself as the root.
        """
        world = self._party.world
        if self._operation == "all_gather":
            return [tensors, self.tensor()]
        if self._operation == "all_to_all":
            return [self.tensors(world.size), tensors]
        root = [] if self._operation == "reduce_scatter" else [world.rank]
        return [self.tensor(), tensors, *root]

    def refuses(self, what: str, *arguments: object) -> Exception:
        """Checks that the call raises on every rank and writes nothing outside its tensors.

        Returns this rank's error.
        """
        __tracebackhide__ = True
        function = compat.function(self._operation)
        what = f"{self._operation} with {what}"
        error = self._party.must_refuse(what, lambda: function(*arguments))
        for buffer in self._buffers:
            buffer.check(None, what, self._party.world.rank)
        return error


class ArgumentTests:
    """Tests of calls that are wrong in a way that a rank can see by itself."""

    @_refusing
    @each(["broadcast", "reduce", "gather", "scatter"])
    def test_bad_root(self, world: World, operation: str) -> None:
        """A root below 0 or past the last rank is refused."""
        caller = _Caller(world, operation)
        no_list = [None] if operation in _LISTS else []
        for root in (-1, world.size, 256):
            caller.refuses(f"root {root}", caller.tensor(), *no_list, root)

    @_refusing
    @each(["gather", "scatter"])
    def test_bad_root_list(self, world: World, operation: str) -> None:
        """The root must pass a list, and the other ranks must not."""
        caller = _Caller(world, operation)
        caller.refuses("no list on the root", *caller.with_list(None))
        if operation == "gather":
            tensors = caller.tensors(world.size)
            caller.refuses("a list off the root", caller.tensor(), tensors, 1 - world.rank)

    @_refusing
    @each(_LISTS)
    def test_bad_list_length(self, world: World, operation: str) -> None:
        """A list with fewer or more tensors than there are ranks is refused."""
        caller = _Caller(world, operation)
        for count in (world.size - 1, world.size + 1):
            caller.refuses(f"a list of {count}", *caller.with_list(caller.tensors(count)))

    @_refusing
    @each([*_LISTS, *_SINGLE, "all_reduce_coalesced"])
    def test_mixed_dtypes(self, world: World, operation: str) -> None:
        """Tensors of different dtypes in one call are refused, even if they are of one width."""
        caller = _Caller(world, operation)
        usual = caller.tensor().dtype
        odd = torch.int32 if usual.is_floating_point else torch.float32
        arguments: list[Any]
        if operation in _SINGLE:
            output, given = _fitting_lengths(operation, world.size)
            arguments = [caller.tensor(output), caller.tensor(given, odd)]
        else:
            tensors = [*caller.tensors(world.size - 1), caller.tensor(dtype=odd)]
            arguments = caller.with_list(tensors) if operation in _LISTS else [tensors]
        error = caller.refuses(f"{usual} and {odd}", *arguments)
        # torch leaves the check of all_gather_single and reduce_scatter_single to the backend,
        # which chooses its own exception.
        assert isinstance(error, ValueError) or operation in _SINGLE[:2], f"raised {error!r}"

    @_refusing
    @each(_SINGLE[:2])
    def test_bad_single_size(self, world: World, operation: str) -> None:
        """A `_single` form refuses a whole that is not exactly one piece for each rank."""
        caller = _Caller(world, operation)
        for whole in (4 * world.size - 1, 4 * world.size + 1, 4, 8 * world.size):
            tensors = [caller.tensor(whole), caller.tensor(4)]
            arguments = tensors if operation == "all_gather_single" else tensors[::-1]
            caller.refuses(f"pieces of 4 and a whole of {whole}", *arguments)

    @_refusing
    @each(["all_to_all_single"])
    def test_bad_splits(self, world: World, operation: str) -> None:
        """Splits that are too few, too many, or do not add up to the length are refused."""
        caller = _Caller(world, operation)
        for splits in ([4], [2, 1, 1], [1, 1], [3, 3]):
            caller.refuses(
                f"splits {splits} of 4", caller.tensor(), caller.tensor(), splits, splits
            )

    @_refusing
    @each(["all_to_all_single"])
    def test_indivisible_length(self, world: World, operation: str) -> None:
        """Without splits, a length that the number of ranks does not divide is refused."""
        caller = _Caller(world, operation)
        caller.refuses("3 elements for 2 ranks", caller.tensor(3), caller.tensor(3))


def _fitting_lengths(operation: str, size: int) -> tuple[int, int]:
    """Returns the lengths of an output and an input that fit each other."""
    whole = 4 * size
    if operation == "all_gather_single":
        return whole, 4
    if operation == "reduce_scatter_single":
        return 4, whole
    return whole, whole
