"""Decides which calls to try on a backend: those that it supports and is not known to get wrong."""

import functools
import math
import sys
from collections.abc import Collection, Iterator, Sequence

import pytest
import torch

from .... import Backend, KnownFailure
from ....marks import known_failures
from .call import COALESCED, DEFINED_ON, REDUCTIONS, TRANSFERS, Call

_SCOPES = known_failures.scopes_of(["AbstractCommTest"])
_LARGE = 2**20
_LAYOUT_TESTS = {
    "gaps": "test_strided",
    "transposed": "test_transposed",
    "channels_last": "test_transposed",
}


class Scope:
    """A filter on calls, made from a backend's capabilities and known failures."""

    def __init__(
        self, backend: Backend, known: Sequence[KnownFailure] = (), scopes: frozenset[str] = _SCOPES
    ) -> None:
        self.backend = backend
        self._scopes = scopes
        self._known = (*backend.known_failures, *known)
        self._fails = functools.cache(self._is_known_to_fail)

    def allows(
        self, call: Call, size: int, *, in_subgroup: bool = False, reused: bool = False
    ) -> bool:
        """Tells whether the call may be tried in a group of `size` ranks.

        `reused` says that the call gets the tensors of the call before it.
        """
        backend = self.backend
        op = call.reduce_op
        needs = (*call.needs, "subgroups") if in_subgroup else call.needs
        return (
            (call.operation not in REDUCTIONS or op == "SUM" or call.dtype in DEFINED_ON[op])
            and backend.supports(*needs)
            and (backend.world_sizes is None or size in backend.world_sizes)
            and not any(self._fails(*test) for test in _tests_like(call, size, reused))
        )

    def counts_alike(self, operations: Collection[str]) -> bool:
        """Tells whether a group's members must agree on its sequence number after these calls."""
        test = "test_members_agree_on_the_sequence_number"
        names = set(operations)
        if "batch_isend_irecv" in operations:
            # A batch is made of sends, and the ranks need not make equally many.
            names.add("send")
        is_known_not_to = any(self._fails(test, f"3-{name}") for name in names)
        return self.backend.supports("sequence_numbers") and not is_known_not_to

    def _is_known_to_fail(self, test: str, case: str) -> bool:
        """Tells whether a known failure covers this case of a test, on this torch and platform."""
        name = known_failures.Name(self._scopes, test, f"[{self.backend}-{case}]")
        matching = (entry for entry in self._known if known_failures.matches(entry, name))
        return any(entry.applies(torch.__version__, sys.platform) for entry in matching)


def scope_of(backend: Backend, item: pytest.Function) -> Scope:
    """Returns the backend's scope, with the known failures of the test's class added."""
    return _scope(
        backend, known_failures.entries_for(item, None), known_failures.name_of(item).scopes
    )


_scope = functools.cache(Scope)


def _tests_like(call: Call, size: int, reused: bool) -> Iterator[tuple[str, str]]:
    """Yields the hand-written tests whose known failures the call would share.

    Each test comes as its name and the id of its parameters.
    """
    operation = call.operation
    nbytes = math.prod(call.shape) * getattr(torch, call.dtype).itemsize
    yield "test_dtype", f"2-{operation}-{call.dtype}"
    yield "test_transfer" if operation in TRANSFERS else "test_collective", f"{size}-{operation}"
    if operation in REDUCTIONS:
        yield "test_reduce_op", f"2-{operation}-{call.reduce_op}"
        yield (
            "test_reduce_op_counts_every_rank",
            f"{1 if size == 1 else 3}-{operation}-{call.reduce_op}",
        )
    traits = {
        "test_uneven": bool(call.rows),
        "test_empty": nbytes == 0,
        "test_large": nbytes >= _LARGE,
        "test_contiguous": len(call.shape) > 1 or "unaligned" in (call.inputs, call.outputs),
        "test_waits_in_any_order": call.async_op,
        "test_late_rank": True,
        "test_reused_tensors": reused,
        "test_coalescing_manager": call.coalescing in COALESCED,
    }
    yield from ((test, f"3-{operation}") for test, has in traits.items() if has)
    if nbytes >= 4 * _LARGE:
        yield "test_very_large", f"2-{operation}"
    if call.inputs in _LAYOUT_TESTS:
        yield _LAYOUT_TESTS[call.inputs], f"2-{operation}"
        if size > 2:
            yield "test_pairs_with_layout", f"2-{operation}-{call.inputs}"
