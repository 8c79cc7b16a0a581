"""Each of these looks stuck or mismatched for a while, and is not."""

import concurrent.futures
import ctypes
import gc
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # It takes seconds, which are no part of any test.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from pytest_c10d.common import compat

pytestmark = pytest.mark.ranks(2)
LONGER_THAN_ANY_SUSPICION = 2


def test_slow_rank(world):
    time.sleep(LONGER_THAN_ANY_SUSPICION * world.rank)
    dist.barrier()


def test_holding_the_gil(world):
    if world.rank == 1 and sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(1000 * LONGER_THAN_ANY_SUSPICION)
    elif world.rank == 1:
        ctypes.PyDLL(None).sleep(LONGER_THAN_ANY_SUSPICION)
    dist.barrier()


def test_huge_transfer(world):
    tensor = torch.full((100_000_000,), world.rank, dtype=torch.int32)
    (dist.recv if world.rank else dist.send)(tensor, 1 - world.rank)
    assert tensor[-1] == 0


@pytest.fixture
def threads():
    started = []
    yield started
    for thread in started:
        thread.join()


def test_late_thread(world, threads):
    if world.rank == 1:
        threads.append(threading.Timer(LONGER_THAN_ANY_SUSPICION, dist.barrier))
        threads[0].start()
    else:
        dist.barrier()


def test_work_queued_for_an_executor(world):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        if world.rank == 1:
            executor.submit(time.sleep, LONGER_THAN_ANY_SUSPICION)
            executor.submit(dist.send, torch.ones(1), 0)
        else:
            dist.recv(torch.ones(1), 1)
        dist.barrier()


def test_each_rank_makes_its_own_group_of_one(world):
    dist.all_reduce(torch.ones(1), group=dist.new_group([world.rank]))


@pytest.mark.ranks(3)
def test_senders_of_different_sizes_to_any_source(world):
    if world.rank == 0:
        dist.recv(torch.ones(2))
        world.store.set("first is in", "")
        dist.recv(torch.ones(1))
    else:
        world.store.wait(["first is in"] if world.rank == 1 else [])
        dist.send(torch.ones(world.rank), 0)


@pytest.mark.ranks(3)
def test_a_second_world_in_which_two_ranks_swap(world):
    world.destroy_group()
    store = dist.PrefixStore("swapped", world.store)
    dist.init_process_group("gloo", store=store, rank=-world.rank % 3, world_size=3)
    time.sleep(LONGER_THAN_ANY_SUSPICION * (world.rank == 1))
    dist.barrier()
    if dist.get_rank() < 2:
        (dist.recv if world.rank else dist.send)(torch.ones(1), 1 - dist.get_rank())


def test_functional_gather_meets_a_plain_one(world):
    if world.rank == 0:
        gather = compat.function("all_gather_single_coalesced", functional)
        gather([torch.ones(2)], dist.group.WORLD)[0].wait()
    else:
        compat.function("all_gather_single")(torch.ones(4), torch.ones(2))


def test_own_wait_timeout(world):
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=LONGER_THAN_ANY_SUSPICION))
        dist.send(torch.ones(1), 1)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(torch.ones(1))


def test_own_group_timeout(world):
    group = dist.new_group(timeout=timedelta(seconds=2 * LONGER_THAN_ANY_SUSPICION))
    if world.rank == 0:
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def test_ddp_join(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for longer in range(2):
        with model.join():
            for step in range(4 if world.rank == longer else 2):
                time.sleep(LONGER_THAN_ANY_SUSPICION if step == 3 and longer else 0)
                model(torch.ones(1, 2)).sum().backward()
        dist.barrier()


def test_compiled_with_eager(world):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(tensor):
        return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 0

    tensor = torch.ones(2)
    if world.rank == 0:
        tensor = compiled(tensor)
    else:
        dist.all_reduce(tensor)
    dist.broadcast(tensor, 0)
    assert tensor.tolist() == [2, 2]


def test_compiled_around_a_graph_break(world):
    @torch.compile(backend="eager")
    def compiled(tensor):
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        return tensor + 1

    assert compiled(torch.ones(1)).item() == 3


def test_arguments_that_may_differ(world):
    sent, expected = [[1, 2], [3, 4]][world.rank], [[1, 3], [2, 4]][world.rank]
    dist.all_to_all_single(torch.ones(sum(expected)), torch.ones(sum(sent)), expected, sent)
    slots = [torch.ones(2), torch.ones(2)] if world.rank == 0 else None
    dist.gather(torch.ones(2), slots, dst=0)
    dist.all_reduce(torch.ones((2, 3) if world.rank else (6,)))
    dist.all_gather_object([None, None], "x" * 100 * world.rank)


def test_a_refused_call_on_one_rank(world):
    if world.rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.ones(1)], torch.ones(1))
    dist.all_reduce(torch.ones(1))


@pytest.mark.ranks(diagnose=False)
def test_misbehaves_on_purpose(world):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)


def test_garbage_is_collected_only_in_the_tests_own_thread(world):
    collectors = set()
    threshold = gc.get_threshold()
    gc.set_threshold(1)
    gc.callbacks.append(lambda phase, info: collectors.add(threading.get_ident()))
    if world.rank == 0:
        time.sleep(0.5)
    dist.barrier()
    gc.set_threshold(*threshold)
    gc.callbacks.pop()
    assert collectors == {threading.get_ident()}


def test_a_collection_that_is_due_waits_for_the_tests_own_thread(world):
    collectors = set()
    threshold = gc.get_threshold()
    gc.set_threshold(1)
    gc.callbacks.append(lambda phase, info: collectors.add(threading.get_ident()))
    for _ in range(5):
        # It empties Python's stock of tuples, so that any new one counts as an allocation.
        gc.collect()
        one_short_of_a_collection = []
        time.sleep(0.1)
        del one_short_of_a_collection
    gc.set_threshold(*threshold)
    gc.callbacks.pop()
    assert collectors == {threading.get_ident()}


def test_the_collectors_settings_are_the_tests_alone():
    threshold = gc.get_threshold()
    # So that the runner's threads are often interrupted in the middle of a pause.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for wanted in range(1000, 1040):
            gc.set_threshold(wanted)
            (gc.enable if wanted % 4 else gc.disable)()
            end = time.monotonic() + 0.03
            while time.monotonic() < end:
                assert (gc.get_threshold()[0], gc.isenabled()) == (wanted, bool(wanted % 4))
    finally:
        gc.set_threshold(*threshold)
        sys.setswitchinterval(interval)


AT_IMPORT = gc.isenabled(), gc.get_threshold()[0] > 0


def test_the_collector_looks_on_while_tests_are_collected():
    assert AT_IMPORT == (True, True)
