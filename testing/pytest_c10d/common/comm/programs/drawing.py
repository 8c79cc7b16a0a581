"""Draws a program from a seed. It uses only `random`, so a seed means the same everywhere."""

import itertools
import math
import random
from typing import Any

import torch

from ....backends.capabilities import DTYPES, REDUCE_OPS
from ..kit.call import OPERATIONS, REDUCTIONS, Call
from ..kit.scope import Scope
from .step import Program, Step

_MOST_BYTES_LOG2 = 22
_TRIES_FOR_A_STEP = 200
_MOST_IN_FLIGHT = 12
_ASPECTS = ("operation", "dtype", "reduce_op", "length", "dimensions", "rows", "root", "group")
# The length of a piece may depend on its source (0), on its target (1), or on both (None).
_UNEVEN = {"all_gather": 0, "reduce_scatter": 1, "all_to_all": None, "all_to_all_single": None}


def draw(seed: object, size: int, count: int, scope: Scope) -> Program:
    """Draws a program of `count` steps for `size` ranks, out of the calls that the scope allows.

    The program has fewer steps only if the backend allows next to nothing.
    """
    drawer = _Drawer(random.Random(f"{seed} {size}"), size)
    steps: list[Step] = []
    for _ in range(count):
        tries = (drawer.step(steps[-1] if steps else None) for _ in range(_TRIES_FOR_A_STEP))
        step = next((one for one in tries if one.is_within(scope, size)), None)
        if step:
            must_wait = len(steps) % _MOST_IN_FLIGHT == 0 and step.then == "go on"
            steps.append(step.but(then="wait") if must_wait else step)
    return Program(size, tuple(steps))


class _Drawer:
    """A source of random steps, which varies all aspects of a call at once.

    It favours near repeats of the last call, since those expose bugs in a backend's caches.
    """

    def __init__(self, chance: random.Random, size: int) -> None:
        self._chance = chance
        self._size = size
        every = [c for n in range(2, size + 1) for c in itertools.combinations(range(size), n)]
        self._groups = [(), (), *chance.sample(every, min(2, len(every)))]

    def step(self, last: Step | None) -> Step:
        """Draws the step that follows `last`."""
        chance = self._chance
        if last and chance.random() < 0.55:
            # This repeats the last call, with at most one aspect changed.
            step = self._change(last, chance.choice([*_ASPECTS, "length", "nothing"]))
            buffers = chance.choice(["reused", "reused", "fresh", "fresh", "dropped"])
        else:
            step = Step(Call("all_reduce"))
            for aspect in ("group", *_ASPECTS[:-1]):
                step = self._change(step, aspect)
            buffers = chance.choice(["reused", "fresh", "fresh", "fresh", "dropped"])
        return step.but(
            buffers=buffers,
            async_op=buffers == "dropped" or chance.random() < 0.5,
            thread=chance.random() < 0.15,
            then=chance.choice(["go on"] * 8 + ["wait", "wait backwards"]),
            seed=chance.randrange(1000),
        )

    def _change(self, step: Step, aspect: str) -> Step:
        """Returns the step with one aspect drawn anew, where that aspect applies to its call."""
        chance = self._chance
        call = step.call
        members = len(step.group) or self._size
        changes: dict[str, Any] = {}
        if aspect == "operation":
            changes = {"operation": chance.choice(OPERATIONS), "rows": ()}
        elif aspect == "dtype":
            changes = {"dtype": chance.choice(DTYPES)}
        elif aspect == "reduce_op" and call.operation in REDUCTIONS:
            changes = {"reduce_op": chance.choice(["SUM", *REDUCE_OPS])}
        elif aspect == "length":
            layouts = {
                side: chance.choice(["aligned", "aligned", "unaligned", "whole"])
                for side in ("inputs", "outputs")
            }
            changes = {"shape": (self._length(call.dtype),), "rows": (), **layouts}
        elif aspect == "dimensions":
            changes = {"shape": self._shape(math.prod(call.shape)), "rows": ()}
        elif aspect == "rows" and call.operation in _UNEVEN and chance.random() < 0.6:
            changes = {"rows": self._rows(call, members)}
        elif aspect == "root":
            changes = {"root": chance.randrange(members)}
        elif aspect == "group":
            group = chance.choice(self._groups)
            changes = {"group": group, "root": call.root % (len(group) or self._size), "rows": ()}
        step = step.but(**changes)
        return step if step.call.operation in REDUCTIONS else step.but(reduce_op="SUM")

    def _length(self, dtype: str) -> int:
        """Draws a length at or near a power of two. Long tensors are rarer, as they take longer."""
        chance = self._chance
        most = _MOST_BYTES_LOG2 - getattr(torch, dtype).itemsize.bit_length() + 1
        power = chance.randint(0, most if chance.random() < 0.3 else 13)
        return max(int(2**power) + chance.choice([-1, 0, 0, 1, chance.randint(-9, 9)]), 0)

    def _shape(self, length: int) -> tuple[int, ...]:
        """Draws a shape that has `length` elements."""
        shape = [length]
        for _ in range(self._chance.choice([0, 0, 1, 1, 2, 3, 5])):
            factor = self._chance.choice([n for n in (1, 2, 3, 4, 5, 7) if shape[0] % n == 0])
            shape[0] //= factor
            shape.insert(self._chance.randint(1, len(shape)), factor)
        return tuple(shape)

    def _rows(self, call: Call, members: int) -> tuple[tuple[int, ...], ...]:
        """Draws a value for `Call.rows` that the call's operation can take."""
        chance = self._chance
        ranks = range(members)
        most = call.shape[0]
        table = [[chance.choice([0, most, chance.randint(0, most)]) for _ in ranks] for _ in ranks]
        by = _UNEVEN[call.operation]
        return tuple(
            tuple(table[s][t] if by is None else table[0][(s, t)[by]] for t in ranks) for s in ranks
        )
