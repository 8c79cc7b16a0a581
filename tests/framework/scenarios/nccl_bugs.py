"""Code that gloo accepts and NCCL does not. Each test has a corrected twin, with `bug` false."""

import pytest
import torch
import torch._dynamo  # It takes seconds, which are no part of any test.
import torch.distributed as dist
from torch import nn

from pytest_c10d.common import compat

pytestmark = pytest.mark.ranks(2, timeout=100)


@pytest.fixture(params=["bug", "twin"])
def bug(request):
    return request.param == "bug"


def ones(count=4):
    return torch.ones(count)


def wait(works):
    for work in works:
        work.wait()


def batch(*calls):
    return dist.batch_isend_irecv([dist.P2POp(call, ones(), peer) for call, peer in calls])


def transfer(world, tensor):
    dist.recv(tensor, 0) if world.rank else dist.send(tensor, 1)


def test_transposed(bug):
    weight = torch.ones(2, 3).t()
    dist.all_gather([torch.empty(3, 2) for _ in "ab"], weight if bug else weight.contiguous())


def test_pieces_with_gaps(bug):
    columns = torch.ones(2, 4).chunk(2, dim=1)
    dist.all_gather([one if bug else one.contiguous() for one in columns], torch.ones(2, 2))


def test_memory_order_differs(world, bug):
    order = torch.contiguous_format if bug and world.rank else torch.channels_last
    dist.all_reduce(torch.ones(2, 3, 4, 5).contiguous(memory_format=order))


@pytest.mark.ranks(backend="reference")
def test_transposed_on_one_side(world, bug):
    """Gloo refuses this by itself."""
    transfer(world, torch.ones(2, 3).t() if bug and world.rank else torch.ones(3, 2))


def test_misread_layout(bug):
    whole = torch.ones(2, 4).t() if bug else torch.ones(4, 2)
    compat.function("reduce_scatter_single")(torch.ones(2, 2), whole)


def test_bitwise(bug):
    dist.all_reduce(torch.tensor([1]), dist.ReduceOp.BOR if bug else dist.ReduceOp.MAX)


def test_int16(world, bug):
    tensor = torch.ones(3, dtype=torch.int16)
    transfer(world, tensor if bug else tensor.view(torch.uint8))


def test_sparse_gradients(bug):
    model = nn.parallel.DistributedDataParallel(nn.Embedding(4, 2, sparse=bug))
    model(torch.tensor([1])).sum().backward()


def test_no_source(world, bug):
    dist.recv(ones(), None if bug else 0) if world.rank else dist.send(ones(), 1)


def test_monitored_barrier(bug):
    dist.monitored_barrier(dist.new_group(backend=None if bug else "gloo"))


def test_larger_buffer(world, bug):
    transfer(world, ones(8 if bug and world.rank else 4))


def test_second_handle(world, bug):
    works = batch((dist.isend, 1 - world.rank), (dist.irecv, 1 - world.rank))
    wait([works[0], works[1]] if bug else works)


def test_receive_first(world, bug):
    calls = [(dist.irecv, 1 - world.rank), (dist.isend, 1 - world.rank)]
    wait([call(ones(), peer) for call, peer in calls] if bug else batch(*calls))


def test_send_first(world, bug):
    calls = [dist.isend, dist.irecv] if bug or world.rank else [dist.irecv, dist.isend]
    wait([call(ones(), 1 - world.rank) for call in calls])


@pytest.mark.ranks(3)
def test_cold_ring(world, bug):
    calls = [(dist.isend, (world.rank + 1) % 3), (dist.irecv, (world.rank - 1) % 3)]
    wait([call(ones(), peer) for call, peer in calls] if bug else batch(*calls))


def test_tags(world, bug):
    if world.rank == 0:
        wait([dist.isend(ones(), 1, tag=tag) for tag in (5, 6)])
    else:
        wait([dist.irecv(ones(), 0, tag=tag) for tag in ((6, 5) if bug else (5, 6))])


def across_groups(world, bug, warm):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if warm else ():
        dist.barrier(group)
    order = groups[::-1] if bug and world.rank else groups
    wait([dist.all_reduce(ones(), group=group, async_op=True) for group in order])


def test_cold_groups(world, bug):
    across_groups(world, bug, warm=False)


def test_warm_groups(world, bug):
    across_groups(world, bug, warm=True)


def test_transfer_and_collective(world, bug):
    first = [dist.irecv(ones(), 0)] if bug and world.rank else []
    works = [*first, dist.all_reduce(ones(), async_op=True)]
    if not first:
        transfer(world, ones())
    wait(works)


def test_receive_ahead_of_a_collective(world, bug):
    transfer(world, ones())
    test_transfer_and_collective(world, bug)


def test_batch_on_one_side(world, bug):
    if world.rank == 0 or not bug:
        wait(batch((dist.isend, 1 - world.rank), (dist.irecv, 1 - world.rank)))
    else:
        dist.send(ones(), 0)
        dist.recv(ones(), 0)


@pytest.mark.ranks(3)
def test_first_batch(world, bug):
    if not bug:
        dist.barrier()
    if world.rank < 2:
        wait(batch((dist.irecv if world.rank else dist.isend, 1 - world.rank)))


def in_flight(bug, tensor, touch):
    work = dist.all_reduce(tensor, async_op=True)
    if not bug:
        work.wait()
    touch()
    work.wait()


def test_never_waited(bug):
    gradient = ones()
    work = dist.all_reduce(gradient, async_op=True)
    if not bug:
        work.wait()
    gradient.div_(2)
    dist.barrier()


def test_view(bug):
    flat = ones(8)
    in_flight(bug, flat[2:6], lambda: flat.view(2, 4)[:, 1].sum())


def test_list(bug):
    tensor = ones()
    in_flight(bug, tensor, tensor.tolist)


def test_print(bug):
    tensor = torch.tensor(1.0)
    in_flight(bug, tensor, lambda: print(tensor))


def test_optimizer(bug):
    weight = nn.Parameter(ones())
    weight.grad = ones()
    in_flight(bug, weight.grad, torch.optim.SGD([weight], lr=1, foreach=True).step)


def test_send_buffer(world, bug):
    tensor = ones()
    if world.rank:
        dist.recv(tensor, 0)
        return
    work = dist.isend(tensor, 1)
    tensor.zero_() if bug else tensor.sum()
    work.wait()


def test_send_buffer_after_a_barrier(world, bug):
    tensor = ones()
    work = dist.irecv(tensor, 0) if world.rank else dist.isend(tensor, 1)
    if not bug:
        work.wait()
    dist.barrier()
    tensor.zero_()
    if bug:
        work.wait()


def test_other_group(bug):
    tensor, group = ones(), dist.new_group()
    in_flight(bug, tensor, lambda: dist.broadcast(tensor, 0, group))


def test_future(bug):
    tensor = ones()
    future = dist.all_reduce(tensor, async_op=True).get_future()
    if not bug:
        future.wait()
    tensor.sum()
    future.wait()


def test_gradient_hook(bug):
    weight, works = nn.Parameter(ones()), []
    weight.register_post_accumulate_grad_hook(
        lambda it: works.append(dist.all_reduce(it.grad, async_op=True))
    )
    weight.sum().backward()
    wait([] if bug else works)
    weight.grad.norm()
    wait(works)


def test_then_dies(world, bug):
    tensor = ones()
    in_flight(bug and world.rank, tensor, tensor.sum)
    world.store.set(f"done {world.rank}", "")
    world.store.wait(["done 0", "done 1"])
    if world.rank:
        world.die()
