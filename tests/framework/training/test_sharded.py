"""Recordings of FSDP2, tensor parallelism, pipelines and resumes, right and with planted bugs."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_c10d import RankFailure, requires_gloo, skip_if_win32

pytestmark = [
    requires_gloo,
    skip_if_win32("each run costs new ranks, which are slow to start there"),
    pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view"),
    # torch 2.10 warns about its own use of TypedStorage.
    pytest.mark.filterwarnings("ignore:TypedStorage is deprecated"),
]
exhaustive = pytest.mark.exhaustive

# For each planted bug, what its report must say.
BUGS = {
    "unseeded": "step 1: the weights differ before the first step",
    "scale": "step 2: every gradient is 2x the reference's",
    "one gradient": "step 2: only these parameters' gradients differ: 0.bias.",
    "data": "step 2: the runs saw other samples",
    "replicas": "step 2: replicas disagree with each other",
    "rate": "step 2: the gradients agree, and the optimizer's rate",
    "state": "step 2: the gradients agree, and the optimizer's state does not",
}


def new_model(bug, middle=nn.Tanh):
    torch.manual_seed(int(bug == "unseeded"))
    # Widths that no mesh here divides evenly.
    return nn.Sequential(nn.Linear(5, 10), middle(), nn.Linear(10, 3))


def batch(step, bug, part=0, parts=1):
    data = torch.Generator().manual_seed(step + 100 * (bug == "data" and step == 2))
    return torch.randn(8, 5, generator=data).chunk(parts)[part]


def loss_of(output, *_):
    return output.float().square().mean()


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def take_step(model, optimizer, step, bug):
    """Plants the bugs that lie between the backward pass and the step."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    for name, parameter in model.named_parameters() if step == 2 else ():
        is_one = (bug, name) == ("one gradient", "0.bias")
        is_a_replica = (bug, name) == ("replicas", "2.bias") and is_last
        if parameter.grad is not None and (bug == "scale" or is_one or is_a_replica):
            local(parameter.grad).mul_(2)
    if step == 2 and bug == "rate":
        optimizer.param_groups[0]["lr"] /= 2
    if step == 2 and bug == "state":
        optimizer.state.clear()
    optimizer.step()
    optimizer.zero_grad()


def parallelize(model, world, layout):
    """Gives this rank's part of each batch, and the number of parts."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import parallel

    if layout == "fsdp and tp":
        mesh = init_device_mesh("cpu", (world.size // 2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
        return world.rank // 2, world.size // 2
    shape = (world.size // 2, 2) if layout == "hybrid" else (world.size,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    policy = MixedPrecisionPolicy(torch.bfloat16 if layout == "bfloat16" else None)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    return world.rank, world.size


def train(world, layout=None, bug=None):
    model = new_model(bug)
    share = parallelize(model, world, layout) if layout else ()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in (1, 2, 3):
        loss_of(model(batch(step, bug, *share))).backward()
        take_step(model, optimizer, step, bug)


def pipeline(world, bug=None, renumbered=False):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, place = new_model(bug), world.rank // (world.size // 2)
    part = model[:2] if place == 0 else model[2:]
    if renumbered:
        part = model = nn.Sequential(*part)
    lanes = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])] if world.size == 4 else [None] * 2
    stage = PipelineStage(part, place, 2, world.device, group=lanes[world.rank % 2])
    schedule, optimizer = (
        Schedule1F1B(stage, 4, loss_of),
        torch.optim.AdamW(part.parameters(), 0.01),
    )
    for step in (1, 2, 3):
        inputs = batch(step, bug)
        schedule.step(target=inputs) if place else schedule.step(inputs)
        if bug == "clip":
            nn.utils.clip_grad_norm_(part.parameters(), 0.01)
        take_step(part, optimizer, step, bug)


def resumable(world, folder, first, last, bug=None, middle=nn.Tanh):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = new_model(bug, middle)
    share = parallelize(model, world, "hybrid")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if first > 1:
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load({"o": saved["o"]} if bug == "weights" else saved, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    for step in range(first, last + 1):
        torch.manual_seed(step + 100 * (bug == "generator"))
        loss_of(model(batch(step, bug, *share))).backward()
        take_step(model, optimizer, step, bug)
    if first == 1:
        dcp.save(
            dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
        )


@pytest.fixture(scope="module")
def one(run_ranks):
    return run_ranks.record(1, train)


def bugs(in_ci, *more):
    marks = {name: [] if name == in_ci else [exhaustive] for name in (*BUGS, *more)}
    return pytest.mark.parametrize("bug", [pytest.param(k, marks=v) for k, v in marks.items()])


def failure_of(run, reference):
    with pytest.raises(AssertionError) as caught:
        run.assert_trains_like(reference)
    return str(caught.value)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (4, "fsdp and tp"),
        (2, "bfloat16"),
        pytest.param(4, "fsdp", marks=exhaustive),
        pytest.param(4, "hybrid", marks=exhaustive),
    ],
)
def test_sharded_training_is_like_one_process(run_ranks, one, size, layout):
    run_ranks.record(size, train, layout, rules="replicas").assert_trains_like(one)


@bugs("replicas")
def test_a_bug_under_fsdp_and_tp_is_named(run_ranks, one, bug):
    assert failure_of(run_ranks.record(4, train, "fsdp and tp", bug), one).startswith(BUGS[bug])


def test_the_rule_follows_a_dtensors_placements(run_ranks):
    with pytest.raises(RankFailure, match=r"after step 2, 2\.bias differs between ranks 0 and 1"):
        run_ranks(2, train_with_a_drift, rules="replicas")


def train_with_a_drift(world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(new_model(None), init_device_mesh("cpu", (2,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in (1, 2):
        loss_of(model(batch(step, None))).backward()
        take_step(model, optimizer, step, "replicas")


@pytest.mark.parametrize("renumbered", [pytest.param(False, marks=exhaustive), True])
def test_a_pipeline_trains_like_one_process(run_ranks, one, renumbered):
    run_ranks.record(2, pipeline, None, renumbered).assert_trains_like(one)


@bugs("one gradient")
def test_a_bug_in_a_pipeline_is_named(run_ranks, one, bug):
    run = run_ranks.record(4 if bug == "replicas" else 2, pipeline, bug)
    assert failure_of(run, one).startswith(BUGS[bug])


@exhaustive
def test_clipping_by_each_stages_own_norm_is_named(run_ranks, one):
    assert "each by a factor of its own" in failure_of(run_ranks.record(2, pipeline, "clip"), one)


@pytest.fixture(scope="module")
def saved(run_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, run_ranks.record(2, resumable, folder, 1, 1)


def test_a_resume_at_another_size_is_like_one_run(run_ranks, one, saved):
    (saved[1] + run_ranks.record(4, resumable, saved[0], 2, 3)).assert_trains_like(one)


@bugs("state", "weights")
def test_a_bug_in_a_resume_at_another_size_is_named(run_ranks, one, saved, bug, tmp_path):
    if bug == "unseeded":
        saved = tmp_path, run_ranks.record(2, resumable, tmp_path, 1, 1, bug)
    told = failure_of(saved[1] + run_ranks.record(4, resumable, saved[0], 2, 3, bug), one)
    assert told.startswith(BUGS.get(bug, "step 2: the weights have changed since the last step"))


@exhaustive
def test_a_resume_at_the_same_size_is_compared_with_dropout_on(run_ranks, tmp_path):
    def record(folder, *steps, bug=None):
        return run_ranks.record(2, resumable, tmp_path / folder, *steps, bug, nn.Dropout)

    straight, before = record("a", 1, 3), record("b", 1, 1)
    (before + record("b", 2, 3)).assert_trains_like(straight)
    told = failure_of(before + record("b", 2, 3, bug="generator"), straight)
    assert (
        told.startswith("step 2: all gradients differ")
        and "restore their state on a resume" in told
    )
