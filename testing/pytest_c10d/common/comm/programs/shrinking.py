"""Makes a failing program as short and as plain as it can be while it still fails."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ..kit.scope import Scope
from .step import Program, Step

_PLAINEST: tuple[dict[str, Any], ...] = (
    {"thread": False},
    {"buffers": "fresh"},
    {"then": "go on"},
    {"async_op": False, "buffers": "fresh"},
    {"async_op": False},
    {"group": (), "rows": ()},
    {"rows": ()},
    {"inputs": "aligned", "outputs": "aligned"},
    {"root": 0},
    {"reduce_op": "SUM"},
    {"dtype": "float32"},
    {"seed": 0},
)


def shrink(program: Program, scope: Scope, fails: Callable[[Program], bool]) -> Iterator[Program]:
    """Yields each smaller program that still fails, so that the caller can stop at any time."""
    tried = {program}
    while True:
        for candidate in _smaller(program):
            is_allowed = all(step.is_within(scope, candidate.size) for step in candidate.steps)
            if candidate.steps and is_allowed and candidate not in tried:
                tried.add(candidate)
                if fails(candidate):
                    program = candidate
                    yield program
                    break
        else:
            return


def _smaller(program: Program) -> Iterator[Program]:
    """Yields the programs to try: with fewer steps, then fewer ranks, then plainer steps."""
    steps = program.steps
    size = program.size
    width = len(steps) // 2
    while width:
        for start in reversed(range(0, len(steps), width)):
            yield Program(size, steps[:start] + steps[start + width :])
        width //= 2
    for fewer in range(2, size):
        yield Program(fewer, tuple(_on_fewer(step, fewer) for step in steps))
    # All steps change together first, since a bug in a cache shows only while they stay alike.
    all_steps = range(len(steps))
    for chosen in (all_steps, *([at] for at in all_steps)):
        for plainer in _changes([steps[at] for at in chosen]):
            changed = (
                step.but(**plainer) if at in chosen else step for at, step in enumerate(steps)
            )
            yield Program(size, tuple(changed))


def _on_fewer(step: Step, size: int) -> Step:
    """Returns the step with its group, root and rows cut down to a world of `size` ranks."""
    group = tuple(range(min(len(step.group), size)))
    members = len(group) or size
    rows = tuple(row[:members] for row in step.call.rows[:members])
    return step.but(group=group, root=min(step.call.root, members - 1), rows=rows)


def _changes(steps: list[Step]) -> Iterator[dict[str, Any]]:
    """Yields changes that make the steps plainer, then changes that shrink a shape they share."""
    yield from _PLAINEST
    if len({step.call.shape for step in steps}) > 1:
        return
    shape = steps[0].call.shape
    if len(shape) > 1:
        yield {"shape": (math.prod(shape),), "rows": ()}
        yield {"shape": (math.prod(shape[:2]), *shape[2:]), "rows": ()}
    for at, length in enumerate(shape):
        powers = (2**power + more for power in range(length.bit_length()) for more in (0, 1))
        for shorter in (one for one in powers if one < length):
            changes: dict[str, Any] = {"shape": (*shape[:at], shorter, *shape[at + 1 :])}
            if at == 0 and len({step.call.rows for step in steps}) == 1:
                rows = steps[0].call.rows
                changes["rows"] = tuple(tuple(min(n, shorter) for n in row) for row in rows)
            elif at == 0:
                changes["rows"] = ()
            yield changes
