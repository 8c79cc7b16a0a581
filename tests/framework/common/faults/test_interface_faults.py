"""Optional interfaces that a backend declares, and that do not work."""

import dataclasses
import functools

import pytest
import torch.distributed as dist
from c10d_reference import REFERENCE, ReferenceGroup, describe

from pytest_c10d import KnownFailure, requires_gloo, skip_if_win32
from pytest_c10d.common import AbstractCommTest, AbstractTimeoutTest
from pytest_c10d.common.comm.splits import SplitTests
from pytest_c10d.common.refusals import is_refusal

pytestmark = skip_if_win32("every failure costs new ranks, which are slow to start there")

caught_by = functools.partial(pytest.mark.caught_by, AbstractCommTest)
caught_by_timeout = functools.partial(pytest.mark.caught_by, AbstractTimeoutTest)


@caught_by("test_all_reduce_after_abort[2]", kind="error")
class AbortRaises(ReferenceGroup):
    def abort(self):
        raise ZeroDivisionError


@caught_by("test_all_reduce_after_abort[2]", kind="error")
class AbortIsDeclaredAndRefused(ReferenceGroup):
    def abort(self):
        raise NotImplementedError


@pytest.mark.exhaustive
@caught_by_timeout("test_abort_frees_a_stuck_call[2]", kind="hang")
class AbortDoesNothing(ReferenceGroup):
    def abort(self):
        pass


@pytest.mark.exhaustive
@caught_by_timeout("test_set_timeout_shortens_the_timeout[2]", kind="hang")
class KeepsItsTimeout(ReferenceGroup):
    def set_timeout(self, timeout):
        pass


@caught_by_timeout("test_set_timeout_lengthens_the_timeout[2]", kind="error")
class TimeoutOnlyShrinks(ReferenceGroup):
    def set_timeout(self, timeout):
        self.timeout = min(self.timeout, timeout)


@caught_by_timeout("test_destroyed_group[2]")
class DestroyedGroupSkipsItsCalls(ReferenceGroup):
    def submit(self, job, outputs, lane="collectives"):
        was_open, self._is_open = self._is_open, True
        try:
            return super().submit(job if was_open else lambda: None, outputs, lane)
        finally:
            self._is_open = was_open


@caught_by_timeout("test_new_group_after_a_timeout[2]")
class TimeoutLeavesItsDataForTheNextGroup(ReferenceGroup):
    stale = None

    def exchange(self, call, tensors, opts):
        try:
            everyone = super().exchange(call, tensors, opts)
        except dist.DistBackendError:
            type(self).stale = tensors
            raise
        return [self.stale] * self.size() if self.stale else everyone


@caught_by("test_sequence_numbers[2]")
class GroupsShareOneCounter(ReferenceGroup):
    def _get_sequence_number_for_group(self):
        return sum(group._collectives for group in dist.distributed_c10d._world.pg_map)


@caught_by("test_completion_hook[2]")
class HookIsCalledAtTheStart(ReferenceGroup):
    hook = None

    def _register_on_completion_hook(self, hook):
        self.hook = hook

    def submit(self, job, outputs, lane="collectives"):
        work = super().submit(job, outputs, lane)
        if self.hook:
            self.hook(work)
        return work


class Shrinks(ReferenceGroup):
    """torch wants the smaller group from C++, so it is gloo's."""

    supports_shrinking = True

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        self.store = store

    def get_group_store(self):
        return self.store

    def shrink(self, excluded, flags, options):
        kept = [rank for rank in range(self.size()) if rank not in excluded]
        store = dist.PrefixStore("shrunk", self.store)
        return dist.ProcessGroupGloo(store, kept.index(self.rank()), len(kept))


class ShrinksToOneRank(Shrinks):
    def shrink(self, excluded, flags, options):
        return dist.ProcessGroupGloo(dist.HashStore(), 0, 1)


def shrinking(group_class):
    backend = describe(group_class.__name__.lower(), group_class)
    return dataclasses.replace(backend, unsupported=REFERENCE.unsupported - {"shrink"})


@requires_gloo
@pytest.mark.ranks(2)
class TestShrinks:
    backend = shrinking(Shrinks)
    test_shrink = SplitTests.test_shrink


class TestShrinksToOneRank(TestShrinks):
    backend = shrinking(ShrinksToOneRank)
    known_failures = (KnownFailure("test_shrink", "each rank is left alone"),)


@pytest.mark.parametrize(
    ("error", "wanted"),
    [
        (NotImplementedError(), True),
        (RuntimeError("Backend mine does not support splitting"), True),
        (RuntimeError("ProcessGroup mine does not yet support sequence numbers."), True),
        (RuntimeError("Only NCCL supports this hook"), True),
        (ZeroDivisionError("division by zero"), False),
        (AttributeError("'NoneType' object has no attribute 'supports'"), False),
        (RuntimeError("illegal memory access"), False),
    ],
    ids=repr,
)
def test_a_crash_is_no_refusal(error, wanted):
    assert is_refusal(error) == wanted
