"""Inputs that every rank can rebuild from a seed, and the results that reducing them must give."""

import functools
import math
import operator
import random
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

PREMUL_FACTOR = 0.375

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}
_SUMS = ("SUM", "AVG", "PREMUL_SUM")


class Wanted(NamedTuple):
    """The values that a result must have, and the error that is allowed in them."""

    values: torch.Tensor
    error: torch.Tensor | None = None
    """The distance by which rounding may move each element. With None, the bits must match."""


def seeded(dtype: torch.dtype, shape: Sequence[int], seed: object) -> torch.Tensor:
    """Returns random values from the dtype's whole range, with its extremes mixed in.

    The values are for calls that move data. Adding them could overflow.
    """
    generator = _generator(seed)
    if dtype == torch.bool:
        return torch.rand(tuple(shape), generator=generator) < 0.5
    if dtype.is_complex:
        return torch.view_as_complex(seeded(dtype.to_real(), (*shape, 2), seed))
    count = math.prod(shape)
    # Eight bytes are drawn at once, since drawing is most of the time that a small call takes.
    words = torch.empty(count * dtype.itemsize // 8 + 1, dtype=torch.int64)
    words.random_(-(2**63), None, generator=generator)
    raw = words.view(torch.uint8)[: count * dtype.itemsize].view(count, dtype.itemsize)
    extremes = _extremes(dtype)[: count // 8]
    places = random.Random(str(seed)).sample(range(count), len(extremes))
    raw.numpy()[places] = extremes.numpy()
    return raw.view(-1).view(dtype).view(tuple(shape))


def reducible(dtype: torch.dtype, reduce_op: str, shape: Sequence[int], seed: str) -> torch.Tensor:
    """Returns random values that can be reduced over dimension 0, in any order, without overflow.

    Within that limit, their range is as wide as it can be.
    """
    if dtype.is_complex:
        return torch.view_as_complex(reducible(dtype.to_real(), reduce_op, (*shape, 2), seed))
    if dtype.is_floating_point:
        return _floats(dtype, reduce_op, tuple(shape), _generator(seed))
    if dtype == torch.bool or reduce_op not in (*_SUMS, "PRODUCT"):
        return seeded(dtype, shape, seed)
    return _integers(dtype, reduce_op, tuple(shape), _generator(seed))


def reduced(inputs: torch.Tensor, reduce_op: str, tolerance: float = 0.0) -> Wanted:
    """Returns the result that reducing `inputs` over dimension 0 must give.

    `tolerance` is the relative error that is allowed on top of rounding.
    """
    dtype = inputs.dtype
    count = len(inputs)
    combine = _COMBINE.get(reduce_op, operator.add)
    if dtype == torch.bool:
        return Wanted(functools.reduce(combine, inputs))
    if not (dtype.is_floating_point or dtype.is_complex):
        # With the top bit flipped, int64 puts uint64 values in their right order.
        flip = -(2**63) if dtype == torch.uint64 and reduce_op in ("MIN", "MAX") else 0
        return Wanted((functools.reduce(combine, inputs.long() ^ flip) ^ flip).to(dtype))
    wide = inputs.to(torch.complex128 if dtype.is_complex else torch.float64)
    result = functools.reduce(combine, wide)
    if reduce_op in ("MIN", "MAX"):
        return Wanted(result, tolerance * result.abs()) if tolerance else Wanted(result.to(dtype))
    factor = {"AVG": 1 / count, "PREMUL_SUM": PREMUL_FACTOR}.get(reduce_op, 1.0)
    magnitude = result.abs() if reduce_op == "PRODUCT" else wide.abs().sum(0) * factor
    # Each step rounds by half an epsilon. The other half covers this computation's own rounding.
    terms = (wide != 0).sum(0) if reduce_op in _SUMS else count
    steps = terms - 1 if reduce_op in ("SUM", "PRODUCT") else terms + 1
    rounding = torch.as_tensor(steps, dtype=torch.float64) * torch.finfo(dtype).eps
    return Wanted(result * factor, magnitude * (rounding + tolerance))


def _generator(seed: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(str(seed).encode()))


@functools.cache
def _extremes(dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        values = [0.0, -0.0, math.inf, -math.inf, math.nan, limits.max, limits.tiny / 2]
    else:
        values = [0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    return torch.tensor(values, dtype=dtype).view(torch.uint8).view(len(values), -1).repeat(4, 1)


def _floats(
    dtype: torch.dtype, reduce_op: str, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    limits = torch.finfo(dtype)
    count = shape[0]
    # The margin keeps partial results finite and normal. Complex moduli need squares to fit too.
    reach = min(int(min(math.log2(limits.max), -math.log2(limits.tiny))), 500) - 2
    reach = reach // count - 1 if reduce_op == "PRODUCT" else reach - count.bit_length()
    reach = max(reach, 0)
    # The ranks share each position's exponent, so that no rank's value drowns another's.
    exponents = torch.randint(-reach, reach + 1, shape[1:], generator=generator)
    exponents *= torch.rand(shape[1:], generator=generator) < 0.5
    signed = torch.rand(shape, dtype=torch.float64, generator=generator) * 2 - 1
    values = (signed + signed.sign()) * torch.exp2(exponents.double())
    if reduce_op in _SUMS:
        # On many ranks, the rounding allowed for a narrow dtype could hide a lost term. So at some
        # positions all ranks but one hold zero, which makes the sum exact.
        is_owner, has_owner = _owners(shape, generator)
        values = values.masked_fill(has_owner & ~is_owner, 0)
    return values.to(dtype)


def _owners(shape: tuple[int, ...], generator: torch.Generator) -> tuple[torch.Tensor, ...]:
    """Gives about one position in four to a single rank, which is then that position's owner.

    Returns two masks: the positions that each rank owns, and the positions that have an owner.
    """
    count = shape[0]
    owner = torch.randint(4 * count, shape[1:], generator=generator)
    return owner == torch.arange(count).view(-1, *[1] * len(shape[1:])), owner < count


def _integers(
    dtype: torch.dtype, reduce_op: str, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    count = shape[0]
    is_product = reduce_op == "PRODUCT"
    largest = min(torch.iinfo(dtype).max, 2**63 - 2)

    def up_to(limit: int) -> torch.Tensor:
        size = torch.randint(limit + 1, shape, generator=generator)
        sign = torch.randint(2, shape, generator=generator) * 2 - 1
        return size * sign if dtype.is_signed else size

    shared = up_to(int((largest * 0.99) ** (1 / count)) if is_product else largest // count)
    # A position's owner draws from the whole range. The other ranks hold 0, or 1 for a product.
    is_owner, has_owner = _owners(shape, generator)
    alone = torch.where(is_owner, up_to(largest), int(is_product))
    return torch.where(has_owner, alone, shared).to(dtype)
