"""Backends that ignore or mishandle a timeout."""

import contextlib
import functools
import time
from datetime import timedelta

import pytest
from c10d_reference import ReferenceGroup

from pytest_c10d import skip_if_win32
from pytest_c10d.common import AbstractTimeoutTest

pytestmark = skip_if_win32("every failure costs new ranks, which are slow to start there")

HALF_AN_HOUR = timedelta(minutes=30)
caught_by = functools.partial(pytest.mark.caught_by, AbstractTimeoutTest)


@caught_by("test_default_group_timeout[3]", kind="hang")
class IgnoresTheGroupsTimeout(ReferenceGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, HALF_AN_HOUR)


@caught_by("test_subgroup_timeout[2]", kind="hang")
class RecvHasNoTimeout(ReferenceGroup):
    def recv(self, tensors, peer, tag):
        self.timeout = HALF_AN_HOUR
        return super().recv(tensors, peer, tag)


@caught_by("test_default_group_timeout[3]")
class GivesUpEarly(ReferenceGroup):
    """Counts the timeout for each peer, once it is connected."""

    def exchange(self, call, tensors, opts):
        everyone = super().exchange(call, tensors, opts)
        self.timeout /= self.size()
        return everyone


@caught_by("test_dead_peer[3]")
class CarriesOnWithoutThePeer(ReferenceGroup):
    def exchange(self, call, tensors, opts):
        with contextlib.suppress(RuntimeError):
            return super().exchange(call, tensors, opts)
        return [tensors] * self.size()


@caught_by("test_timeout_is_per_group_and_per_call[2]", kind="error")
class TimeoutRunsFromCreation(ReferenceGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        self.end = time.monotonic() + timeout.total_seconds()

    def exchange(self, call, tensors, opts):
        if time.monotonic() > self.end:
            raise TimeoutError("timed out")
        return super().exchange(call, tensors, opts)


@caught_by("test_call_timeout[2]", kind="hang")
class IgnoresTheCallsTimeout(ReferenceGroup):
    def exchange(self, call, tensors, opts):
        return super().exchange(call, tensors, None)


@caught_by("test_wait_timeout[2-rooted]")
class WaitOfScatterHidesItsTimeout(ReferenceGroup):
    def scatter(self, outputs, inputs, opts):
        work = super().scatter(outputs, inputs, opts)
        wait = work.wait

        def quiet_wait(timeout=None):
            with contextlib.suppress(RuntimeError):
                wait(timeout)
            return True

        work.wait = quiet_wait
        return work


@caught_by("test_rank_0_never_arrives[2]", kind="hang")
class WaitsForRank0ForEver(ReferenceGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        if rank == 0:
            store.set("address", "")
        store.wait(["address"], HALF_AN_HOUR)
