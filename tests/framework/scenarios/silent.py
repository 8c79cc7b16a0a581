"""Training programs that raise nothing, each with a bug and without it, on DDP and on FSDP2.

Most are modelled on a public report. As a script it runs one bug: `silent.py NAME ddp|fsdp FOLDER`.
"""

import random
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Job:
    def __init__(self, wrapper, folder):
        self.wrapper, self.folder, self.rank = wrapper, folder, dist.get_rank()
        torch.manual_seed(0)
        self.data = torch.randn(32, 4)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 2))
        self.sampler = DistributedSampler(self.data)
        self.loader = DataLoader(self.data, 4, sampler=self.sampler)

    def wrap(self, *more, stale=False):
        early = list(self.net.parameters())
        if self.wrapper == "ddp":
            if stale:
                self.net[0], self.net[2] = nn.Linear(4, 8), nn.Linear(8, 2)
            self.model = nn.parallel.DistributedDataParallel(self.net)
        else:
            from torch.distributed.fsdp import fully_shard

            self.model = fully_shard(self.net, mesh=dist.init_device_mesh("cpu", (2,)))
        groups = [early if stale else list(self.model.parameters()), *more]
        self.optimizer = torch.optim.SGD([{"params": one} for one in groups], 0.1, foreach=False)
        return self

    def step(self, outputs):
        outputs.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, epochs=2, forward=None):
        for epoch in range(epochs):
            self.sampler.set_epoch(epoch)
            for batch in self.loader:
                self.step((forward or self.model)(batch))

    @torch.no_grad()
    def evaluate(self, loader):
        self.model.eval()
        return torch.cat([self.model(batch)[:, 0].square() for batch in loader])


def same_order(job, bug):
    """https://github.com/cszn/KAIR/pull/106"""
    job.wrap()
    for epoch in range(2):
        job.sampler.set_epoch(0 if bug else epoch)
        for batch in job.loader:
            job.step(job.model(batch))


def same_samples(job, bug):
    """https://github.com/pixeli99/SVD_Xtend/issues/75"""
    job.wrap()
    random.seed(0 if bug else job.rank)
    for _ in range(4):
        job.step(job.model(job.data[random.sample(range(32), 4)]))


def same_samples_by_seed(job, bug):
    """https://github.com/NVlabs/LongLive/issues/71"""
    job.sampler.seed = job.rank if bug else 7
    job.wrap().train()


def replicas(job, bug):
    """https://github.com/jingyaogong/minimind/issues/853"""
    if job.wrapper == "ddp":
        return job.wrap().train(forward=job.net if bug else None)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    job.model = fully_shard(job.net, mesh=mesh)
    job.optimizer = torch.optim.SGD(job.model.parameters(), 0.1 + bug * job.rank)
    return job.train()


def own_copies(job, bug):
    """https://github.com/kohya-ss/sd-scripts/pull/989"""
    adapter = nn.Linear(2, 2)
    if not bug:
        job.net.append(adapter)
        return job.wrap().train()
    return job.wrap(list(adapter.parameters())).train(forward=lambda x: adapter(job.model(x)))


def no_gradient(job, bug):
    """https://github.com/intelligent-machine-learning/dlrover/issues/584"""
    job.wrap(stale=bug).train()


def eval_mode(job, bug):
    """https://github.com/webis-de/small-text/issues/40"""
    job.wrap()
    for batch in job.loader:
        job.step(job.model(batch))
        job.evaluate([job.data])
        job.model.train(not bug)


def lost_state(job, bug):
    """https://github.com/RLinf/RLinf/pull/1570"""
    import torch.distributed.checkpoint as dcp

    torch.manual_seed(job.rank)
    job.wrap().train(1)
    state = {"model": job.model.state_dict(), "step": 4}
    state["rng" if bug else f"rng_{job.rank}"] = torch.get_rng_state()
    dcp.save(state, checkpoint_id=job.folder)


def one_file(job, bug):
    """https://github.com/huggingface/accelerate/pull/4164"""
    job.wrap().train(1)
    torch.save({"position": job.rank}, job.folder / ("loader.bin" if bug else f"{job.rank}.bin"))


def padding(job, bug):
    """https://github.com/pytorch/pytorch/issues/25162"""
    job.wrap().train(1)
    held_out = job.data[:15]
    sampler = DistributedSampler(held_out, shuffle=False)
    scores = job.evaluate(DataLoader(held_out, 4, sampler=sampler))
    scores = scores if bug else scores[: len(range(job.rank, 15, 2))]
    dist.all_reduce(totals := torch.tensor([scores.sum(), len(scores)]))
    print(f"validation loss {totals[0] / totals[1]:.3f}")


def shard_score(job, bug):
    job.wrap().train(1)
    score = job.evaluate(DataLoader(job.data, 4, sampler=DistributedSampler(job.data))).mean()
    if not bug:
        dist.all_reduce(score, dist.ReduceOp.AVG)
    print(f"validation loss {score:.3f}")


PROGRAMS = [
    *(same_order, same_samples, same_samples_by_seed, own_copies, no_gradient, eval_mode),
    *(one_file, padding, shard_score, lost_state, replicas),
]
pytestmark = pytest.mark.ranks(2, rules="training")


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("version", ["right", "bug"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test(world, wrapper, version, program):
    program(Job(wrapper, world.shared_dir), version == "bug")


def test_local_sgd(world):
    job = Job("ddp", None).wrap()
    with job.model.no_sync():
        job.train(1)
    for parameter in job.model.parameters():
        dist.all_reduce(parameter.data, dist.ReduceOp.AVG)


def test_a_look_into_the_loader_and_a_score_for_each_rank(world):
    job = Job("ddp", None).wrap()
    next(iter(job.loader))
    job.train(1)
    print(f"rank {job.rank}: validation loss {job.evaluate(job.loader).mean():.3f}")


def test_a_constant_batch_and_a_frozen_layer_in_eval_mode(world):
    job = Job("ddp", None)
    job.net[:2].requires_grad_(False).eval()
    job.wrap()
    for _ in range(3):
        job.step(job.model(job.data))


@pytest.mark.ranks(rules="training -same-order")
def test_allowed(world):
    same_order(Job("ddp", None), True)


def test_join(world):
    job = Job("ddp", None).wrap()
    job.optimizer = torch.optim.Adam(job.model.parameters())
    for _ in range(2):
        with job.model.join():
            for batch in job.data[job.rank * 12 :].split(8):
                job.step(job.model(batch))


def test_stray_barrier(world):
    job = Job("ddp", None).wrap()
    for _ in range(3):
        job.train(1)
        if job.rank == 0:
            dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Job(sys.argv[2], Path(sys.argv[3])), True)
    dist.destroy_process_group()
