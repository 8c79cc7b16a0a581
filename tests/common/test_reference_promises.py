"""What the reference backend's README promises, beyond what the suite asks of any backend."""

import re
import threading
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from c10d_reference import REFERENCE, ReferenceGroup

from pytest_c10d import skip_if_win32
from pytest_c10d.common import compat, loopback
from pytest_c10d.common.blocking import meet

pytestmark = pytest.mark.ranks(2, backend=REFERENCE, timeout=60)

README = Path(__file__).parents[2] / "examples" / "reference_backend" / "README.md"


@pytest.mark.ranks(init=False, isolation="process")
def test_no_call_falls_through_to_another_backend(world):
    import torch.distributed._functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh

    sockets = psutil.Process().net_connections("inet")
    world.init_group()
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("outer", "inner"))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model(torch.full((2,), world.rank + 1.0)).backward()
    assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
    assert functional.all_reduce(torch.ones(1), "sum", mesh["inner"]).tolist() == [2]

    assert psutil.Process().net_connections("inet") == sockets
    for group in (dist.group.WORLD, *mesh.get_all_groups()):
        assert isinstance(group, ReferenceGroup)
        assert group._device_types == []
        # Where torch looks for a call that the class does not define.
        with pytest.raises(RuntimeError, match=r"(?i)backend"):
            dist.ProcessGroup._get_backend(group, torch.device("cpu"))


@pytest.mark.ranks(diagnose=False)
@pytest.mark.parametrize("difference", ["operation", "root", "op", "dtype", "length"])
def test_ranks_that_disagree_all_raise_and_the_group_survives(world, difference):
    odd, tensor = world.rank == 1, torch.ones(2)
    with pytest.raises(dist.DistBackendError, match=r"rank \d called .*, but rank \d called"):
        if difference == "operation":
            dist.broadcast(tensor, 0) if odd else dist.all_reduce(tensor)
        elif difference == "root":
            dist.broadcast(tensor, world.rank)
        elif difference == "op":
            dist.all_reduce(tensor, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
        elif difference == "dtype":
            dist.all_reduce(tensor.int() if odd else tensor)
        else:
            dist.all_reduce(tensor[:1] if odd else tensor)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2, 2]


def test_collectives_run_in_the_order_of_the_calls(world):
    tensor = torch.ones(1)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(10)]
    works[-1].wait()
    assert tensor.item() == 2**10


def test_a_send_ends_when_it_is_received_and_a_wait_that_gives_up_does_no_harm(world):
    tensor = torch.tensor([world.rank + 5])
    if world.rank == 0:
        work = dist.isend(tensor, 1)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(seconds=0.1))
        meet(world, "gave up")
        assert work.wait()
    else:
        meet(world, "gave up")
        dist.recv(tensor, 0)
    assert tensor.item() == 5


@pytest.mark.ranks(diagnose=False)
def test_a_peer_that_leaves_fails_the_work_and_its_future(world):
    if world.rank == 1:
        world.destroy_group()
        return
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(RuntimeError, match="rank 1 has left"):
        work.get_future().wait()
    with pytest.raises(dist.DistBackendError, match="rank 1 has left"):
        work.wait()


@pytest.mark.ranks(diagnose=False)
def test_abort_frees_a_waiting_rank(world):
    if world.rank == 0:
        work = dist.barrier(async_op=True)
        dist.group.WORLD.abort()
        with pytest.raises(dist.DistBackendError, match="the group is broken"):
            work.wait()
    meet(world, "aborted")


@pytest.mark.ranks(init=False)
def test_an_idle_group_has_no_thread_and_no_message(world):
    world.init_group()
    # Over the largest value that is stored in one piece.
    large = torch.arange(1_100_000, dtype=torch.int64)
    gathered = torch.empty(2 * len(large), dtype=torch.int64)
    compat.function("all_gather_single")(gathered, large)
    assert torch.equal(gathered, large.repeat(2))
    dist.send(large, 1) if world.rank == 0 else dist.recv(large, 0)
    meet(world, "after")
    keys = world.store.list_keys()
    assert any("joined" in key for key in keys)
    assert not [key for key in keys if "round" in key or "mail" in key]
    for thread in threading.enumerate():
        if thread.name == "c10d-reference":
            thread.join(10)
            assert not thread.is_alive()


@skip_if_win32(loopback.NOT_ON_WINDOWS)
@pytest.mark.ranks(3, init=False, env=loopback.NO_DNS)
def test_a_tcp_store_carries_large_tensors_and_outlasts_the_last_collective(world):
    if world.rank == 0:
        store = loopback.serve(wait_for_workers=False)
        world.store.set("port", str(store.port))
    else:
        store = dist.TCPStore(loopback.HOST, int(world.store.get("port")))
    world.init_group(store=store)
    del store
    large = torch.arange(1_100_000, dtype=torch.int64)
    dist.all_reduce(large)
    world.destroy_group()
    assert torch.equal(large, torch.arange(0, 3_300_000, 3))


@pytest.mark.ranks(init=False)
def test_the_readme_variant_overrides_one_step(world):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[1], namespace)
    namespace["FORGETFUL"].setup()
    dist.init_process_group("forgetful", store=world.store, rank=world.rank, world_size=2)
    tensor = torch.tensor([world.rank + 5])
    dist.all_reduce(tensor)
    assert (tensor.item(), dist.group.WORLD.name()) == (5, "forgetful")
