"""Faults in when things happen, in which message goes where, and in what is left behind."""

import functools
import os
import threading
import time

import pytest
import torch
from c10d_reference import ReferenceGroup, ReferenceWork

from pytest_c10d.common import AbstractCommTest

caught_by = functools.partial(pytest.mark.caught_by, AbstractCommTest)


def finished(outputs=()):
    work = ReferenceWork(outputs)
    work.run(lambda: None)
    return work


class _ChangesHandles(ReferenceGroup):
    def submit(self, *arguments, **keywords):
        work = super().submit(*arguments, **keywords)
        self.change(work)
        return work


# Early completion.


@caught_by("test_late_rank[3-all_reduce]")
class WaitGivesUpQuietly(ReferenceGroup):
    def allreduce(self, tensors, opts):
        work = super().allreduce(tensors, opts)
        work._done.wait(0.01)
        return finished(tensors)


@caught_by("test_batch_isend_irecv_one_way[2]")
class ReceiveCompleteOncePosted(ReferenceGroup):
    def recv(self, tensors, peer, tag):
        super().recv(tensors, peer, tag)
        return finished(tensors)


@caught_by("test_late_rank[3-send]")
class SendReadsItsBufferAfterReturning(ReferenceGroup):
    def send(self, tensors, peer, tag):
        threading.Timer(0.01, super().send, (tensors, peer, tag)).start()
        return finished()


@caught_by("test_is_completed_waits_for_peer[2-broadcast]")
class AlwaysCompleted(_ChangesHandles):
    def change(self, work):
        work.is_completed = lambda: True


@caught_by("test_future[2-all_gather]")
class FutureDoneFromTheStart(_ChangesHandles):
    def change(self, work):
        work.get_future = finished().get_future


@caught_by("test_future_value[2-all_reduce]")
class FutureHoldsTheInput(ReferenceGroup):
    def allreduce(self, tensors, opts):
        before = [tensors[0].clone()]
        super().allreduce(tensors, opts)
        return self.submit(lambda: None, before)


@caught_by("test_collective[2-all_to_all]")
class LastOutputKeptAsScratch(ReferenceGroup):
    last = None

    def alltoall(self, outputs, inputs, opts):
        if self.last is not None:
            self.last.zero_()
        self.last = outputs[0]
        return super().alltoall(outputs, inputs, opts)


# Long sequences.


@caught_by("test_long_sequence[2-broadcast]")
class CounterWrapsOntoAnOldSlot(ReferenceGroup):
    calls = 0

    def broadcast(self, tensors, opts):
        self.calls += 1
        return finished(tensors) if self.calls % 1024 == 0 else super().broadcast(tensors, opts)


@caught_by("test_long_sequence[2-all_to_all_single]")
class FullQueueDropsTheCall(ReferenceGroup):
    """Its slots are freed by `wait`."""

    in_flight = 0

    def submit(self, job, outputs):
        self.in_flight += 1
        work = super().submit(job if self.in_flight <= 128 else lambda: None, outputs)

        def wait(*arguments):
            self.in_flight -= 1
            return ReferenceWork.wait(work, *arguments)

        work.wait = wait
        return work


@caught_by("test_waits_in_any_order[3-all_reduce]")
class OneStagingBufferForEachLength(ReferenceGroup):
    def allreduce(self, tensors, opts):
        [tensor] = tensors
        staging = vars(self).setdefault(f"staging {len(tensor)}", torch.empty_like(tensor))
        super().allreduce([staging.copy_(tensor)], opts)
        return self.submit(lambda: self.write(tensor, staging), tensors)


@caught_by("test_mixed_sequence[3]")
class ReduceOpKeptInTheGroup(ReferenceGroup):
    """A later call replaces the op of one that is still in flight."""

    def allreduce(self, tensors, opts):
        self.op = opts.reduceOp.op.name

        def job():
            everyone = self.exchange("all_reduce", tensors, opts)
            self.write(tensors[0], self.combine([theirs[0] for theirs in everyone], self.op))

        return self.submit(job, tensors)


# Barriers.


@caught_by("test_barrier[3]")
class BarrierWaitsForOneNeighbour(ReferenceGroup):
    def barrier(self, opts=None):
        self.send([torch.zeros(1)], (self.rank() + 1) % self.size(), 0)
        return self.recv([torch.zeros(1)], (self.rank() - 1) % self.size(), 0)


@caught_by("test_barrier[2]")
class BarrierHoldsOnlyOnce(ReferenceGroup):
    passed = False

    def barrier(self, opts=None):
        passed, self.passed = self.passed, True
        return finished() if passed else super().barrier(opts)


@caught_by("test_barrier_in_subgroup[4]")
class BarrierOnlyInTheWorld(ReferenceGroup):
    def barrier(self, opts=None):
        is_world = self.size() == torch.distributed.get_world_size()
        return super().barrier(opts) if is_world else finished()


@caught_by("test_barrier_drains_all_reduce[3]")
class BarrierOvertakesCollectives(ReferenceGroup):
    def combine(self, parts, op):
        time.sleep(0.1)
        return super().combine(parts, op)

    def barrier(self, opts=None):
        peers = [peer for peer in range(self.size()) if peer != self.rank()]
        works = [call([torch.zeros(1)], p, 0) for call in (self.send, self.recv) for p in peers]
        return self.submit(lambda: all(work.wait() for work in works), [], lane="barrier")


# Tags and sources.


class _ChangesTags(ReferenceGroup):
    def send(self, tensors, peer, tag):
        return super().send(tensors, peer, tag & self.mask)

    def recv(self, tensors, peer, tag):
        return super().recv(tensors, peer, tag & self.mask)


@caught_by("test_batch_isend_irecv_tags[2]")
class TagsIgnored(_ChangesTags):
    mask = 0


@caught_by("test_recv_picks_its_tag[2]")
class TagIs16Bits(_ChangesTags):
    mask = 0xFFFF


@caught_by("test_recv_picks_its_source[3]")
class SourceIgnored(ReferenceGroup):
    def recv(self, tensors, peer, tag):
        return self.recv_anysource(tensors, tag)


@caught_by("test_recv_from_any_source_picks_its_tag[3]")
class AnySourceMeansAnyTag(_ChangesTags):
    mask = 0

    def recv_anysource(self, tensors, tag):
        return super().recv_anysource(tensors, 0)


@caught_by("test_recv_from_any_source[3]")
class SenderAlwaysRankZero(_ChangesHandles):
    def change(self, work):
        work._source_rank = lambda: 0


# Leaks.


@caught_by("test_new_group_leaks_nothing[2]")
class DescriptorLeftOpen(ReferenceGroup):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        os.open(os.devnull, os.O_RDONLY)


@caught_by("test_init_process_group_leaks_nothing[2]")
class ThreadNeverJoined(ReferenceGroup):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        threading.Thread(target=threading.Event().wait, daemon=True).start()


@caught_by("test_calls_leak_nothing[2-gather]")
class HandlesKeptForEver(_ChangesHandles):
    def change(self, work):
        vars(self).setdefault("history", []).append(work)


@caught_by("test_all_reduce_leaks_no_memory[2]")
class StagingCopiesNeverFreed(ReferenceGroup):
    def write(self, output, value):
        vars(self).setdefault("pool", []).append(value)
        super().write(output, value)
