"""Which steps a backend can be asked for: those it supports, and is not known to get wrong."""

import math
import sys
from collections.abc import Iterator, Sequence

import torch

from pytest_c10d import Backend, KnownFailure
from pytest_c10d.marks import known_failures

from ..kit.call import DEFINED_ON, REDUCTIONS, TRANSFERS
from .step import Step

_SCOPES = frozenset(["AbstractCommTest"])
_LARGE = 2**20


class Scope:
    """A backend's description, read as a filter on steps."""

    def __init__(self, backend: Backend, known: Sequence[KnownFailure] = ()) -> None:
        self._backend = backend
        applying = (*backend.known_failures, *known)
        self._known = [one for one in applying if one.applies(torch.__version__, sys.platform)]

    def allows(self, step: Step, size: int) -> bool:
        call, backend = step.call, self._backend
        members = len(step.group) or size
        return (
            (call.operation not in REDUCTIONS or call.dtype in DEFINED_ON[call.reduce_op])
            and backend.supports(*call.needs, *(["subgroups"] if step.group else []))
            and (backend.world_sizes is None or members in backend.world_sizes)
            and not any(
                known_failures.matches(
                    entry, known_failures.Name(_SCOPES, test, f"[{backend}-{case}]")
                )
                for test, case in _tests_like(step, members)
                for entry in self._known
            )
        )


def _tests_like(step: Step, size: int) -> Iterator[tuple[str, str]]:
    """The hand-written tests, with their parameters, whose known failure the step would share."""
    call = step.call
    operation = call.operation
    length = math.prod(call.shape) * getattr(torch, call.dtype).itemsize
    yield "test_dtype", f"2-{operation}-{call.dtype}"
    yield "test_transfer" if operation in TRANSFERS else "test_collective", f"{size}-{operation}"
    if operation in REDUCTIONS:
        yield "test_reduce_op", f"2-{operation}-{call.reduce_op}"
        yield "test_reduce_op_counts_every_rank", f"3-{operation}-{call.reduce_op}"
    traits = {
        "test_uneven": bool(call.rows),
        "test_empty": length == 0,
        "test_large": length >= _LARGE,
        "test_contiguous": len(call.shape) > 1 or "unaligned" in (call.inputs, call.outputs),
        "test_waits_in_any_order": call.async_op,
        "test_late_rank": True,
        "test_reused_tensors": step.buffers == "reused",
    }
    yield from ((test, f"3-{operation}") for test, has in traits.items() if has)
    if length >= 4 * _LARGE:
        yield "test_very_large", f"2-{operation}"
