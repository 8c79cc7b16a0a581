"""Optimizers and wrappers of real training, and what changes outside the optimizer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_c10d import RankFailure, requires_gloo

pytestmark = [requires_gloo, pytest.mark.filterwarnings("ignore")]
exhaustive = pytest.mark.exhaustive


class Owned(torch.optim.Optimizer):
    """As Muon is written: one rank keeps a parameter's momentum, and shares the new weights."""

    def __init__(self, parameters, reduces):
        super().__init__(parameters, {"lr": 0.1})
        self.reduces = reduces

    @torch.no_grad()
    def step(self):
        for at, one in enumerate(self.param_groups[0]["params"]):
            if self.reduces:
                dist.all_reduce(one.grad.div_(dist.get_world_size()))
            if at % dist.get_world_size() == dist.get_rank():
                momentum = self.state[one].setdefault("momentum", torch.zeros_like(one))
                one.sub_(momentum.lerp_(one.grad, 0.1), alpha=0.1)
            dist.broadcast(one, at % dist.get_world_size())


def wrap(net, world, twists):
    if "flat" in twists and world.size > 1:
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        options = {"use_orig_params": "original" in twists, "device_id": world.device}
        policy = ModuleWrapPolicy([nn.Linear] if "nested" in twists else [])
        return FullyShardedDataParallel(net, auto_wrap_policy=policy, **options)
    return net if {"reduces", "by hand"} & set(twists) else DistributedDataParallel(net)


def train(world, *twists, path=None):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if "bfloat16" in twists else torch.float32
    net = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3)).to(dtype)
    batches = torch.randn(4, 8, 5, dtype=dtype)
    average = None if "flat" in twists else copy.deepcopy(net).requires_grad_(False)
    model = wrap(net, world, twists)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused="fused" in twists)
    if "owned" in twists:
        optimizer = Owned(net.parameters(), "reduces" in twists)
    parts = {"weights": net, "average": average, "optimizer": optimizer}
    first = 2 if path and path.exists() else 0
    for name, state in torch.load(path).items() if first else ():
        if f"loses {name}" not in twists:
            parts[name].load_state_dict(state)
    scaler = torch.amp.GradScaler("cpu", enabled="scaled" in twists)
    for step in range(first, 4):
        optimizer.zero_grad()
        loss = model(batches[step].chunk(world.size)[world.rank]).square().mean()
        scaler.scale(loss * (1e38 if "scaled" in twists and step == 1 else 1)).backward()
        for one in list(net.parameters())[1:] if "by hand" in twists else ():
            dist.all_reduce(one.grad.div_(world.size))
        if "doubled" in twists and step == 2 and world.rank == 1:
            list(model.parameters())[-1].grad.mul_(2)
        scaler.step(optimizer)
        scaler.update()
        change_by_hand(net, average, world, twists)
        if path and step == 1 and world.rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)
    for one in net.parameters() if "summed" in twists else ():
        dist.all_reduce(one.data)


@torch.no_grad()
def change_by_hand(net, average, world, twists):
    for kept, one in zip(average.parameters(), net.parameters(), strict=True) if average else ():
        one.mul_(1 - 1e-5 * world.size * ("decayed" in twists))
        if "clamped" in twists:
            one.clamp_(-0.3, 0.3)
        if world.rank == 0 and not ("stale" in twists and world.size > 1):
            kept.lerp_(one, 0.1)


def failure_of(run, reference):
    with pytest.raises(AssertionError) as caught:
        run.assert_trains_like(reference)
    return str(caught.value)


@pytest.fixture(scope="module")
def one(run_ranks):
    return run_ranks.record(1, train)


@pytest.mark.parametrize(
    ("twists", "of_the_reference"),
    [
        ("scaled+fused", "scaled"),
        ("owned+reduces", "owned"),
        pytest.param("owned", "owned", marks=exhaustive),
        pytest.param("clamped", "clamped", marks=exhaustive),
        pytest.param("bfloat16", "bfloat16", marks=exhaustive),
    ],
)
def test_a_right_program_passes(run_ranks, twists, of_the_reference):
    run = run_ranks.record(2, train, *twists.split("+"))
    run.assert_trains_like(run_ranks.record(1, train, of_the_reference))
    assert repr(run) == f"<Recording of {3 if 'scaled' in twists else 4} steps>"


@pytest.mark.parametrize(
    "twists",
    [
        "flat+nested",
        pytest.param("flat", marks=exhaustive),
        pytest.param("flat+original", marks=exhaustive),
        pytest.param("flat+original+nested", marks=exhaustive),
    ],
)
def test_fsdp1_is_compared_under_the_models_own_names(run_ranks, one, twists):
    told = failure_of(run_ranks.record(2, train, *twists.split("+"), "doubled"), one)
    if twists == "flat":
        # With one flat parameter, rank 1's shard holds a part of every parameter.
        assert told.startswith("step 3: all gradients differ")
    else:
        assert told.startswith("step 3: only these parameters' gradients differ: 2.")
        assert "2.bias" in told.partition("\n")[0]
        assert "0.weight" not in told
    assert "\n2.bias " in told and "flat_param" not in told


@pytest.mark.parametrize(
    ("twist", "told"),
    [
        (
            "stale",
            "step 2: state outside the optimizer has not changed as the reference's did",
        ),
        ("summed", "step 4: the weights have changed after this last step"),
        pytest.param("decayed", "step 2: the weights have changed since", marks=exhaustive),
    ],
    ids=lambda text: text if len(text) < 10 else "",
)
def test_a_change_outside_the_optimizer_is_named(run_ranks, one, twist, told):
    reference = run_ranks.record(1, train, twist) if twist == "decayed" else one
    assert failure_of(run_ranks.record(2, train, twist), reference).startswith(told)


def test_a_killed_job_is_sliced_and_its_resume_needs_no_tolerance(run_ranks, tmp_path):
    def record(*twists, steps=None, path=tmp_path / "saved"):
        return run_ranks.record(2, lambda w: train(w, "bfloat16", *twists, path=path), steps=steps)

    straight, killed = record(path=None), record(steps=3)
    assert (repr(killed), killed.results) == ("<Recording of 3 steps>", [None, None])
    (killed[:2] + record()).assert_trains_like(straight)
    assert killed[1:].traffic(step=2) == straight.traffic(step=3)
    killed[-2:].assert_trains_like(straight[1:3])
    told = failure_of(killed[:2] + record("loses weights"), straight)
    assert told.startswith("step 3: the weights have changed since the last step")
    with pytest.raises(TypeError, match="takes a slice"):
        killed[0]


@exhaustive
def test_a_resume_that_loses_the_average_fails(run_ranks, one, tmp_path):
    def record(*twists, steps=None):
        return run_ranks.record(2, lambda w: train(w, *twists, path=tmp_path / "s"), steps=steps)

    resumed = record(steps=2) + record("loses average")
    assert failure_of(resumed, one).startswith("step 3: state outside the optimizer")
    resumed.assert_trains_like(one, ignore="Sequential#1")


def test_the_rule_names_a_gradient_that_a_reduction_by_hand_leaves_out(run_ranks):
    with pytest.raises(RankFailure, match=r"after step 1, 0\.weight differs between ranks 0 and 1"):
        run_ranks(2, train, "by hand", rules="replicas")


@pytest.mark.ranks(2, rules="replicas")
def test_the_rule_allows_weights_that_are_averaged_now_and_then(world):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.full((3,), 1.0 + world.rank)).square().sum().backward()
        optimizer.step()
        for one in model.parameters():
            dist.all_reduce(one.data.div_(2))
    assert model.weight.grad is not None


@exhaustive
@pytest.mark.parametrize(
    ("program", "told"),
    [
        (lambda world: DistributedDataParallel(nn.SyncBatchNorm(4)), "the CPU is the limit"),
        (
            lambda world: dist.all_gather(
                [torch.ones(1), torch.ones(2)], torch.ones(world.rank + 1)
            ),
            "gloo is the limit",
        ),
    ],
    ids=["SyncBatchNorm", "all_gather"],
)
def test_what_only_a_gpu_can_do_is_named(run_ranks, program, told):
    with pytest.raises(RankFailure, match=told):
        run_ranks(2, program)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.scripted = torch.jit.script(nn.Linear(3, 3))
        self.lazy = nn.LazyLinear(3)
        self.compiled = torch.compile(
            nn.Sequential(nn.Dropout(), nn.Linear(3, 1)), backend="aot_eager"
        )

    def forward(self, batch, *, module=None):
        return self.compiled(self.lazy(self.scripted(batch["x"])))


def awkward(world):
    torch.manual_seed(0)
    model = Awkward()
    model({"x": torch.zeros(1, 3)}, module=torch.eye(2).to_sparse())
    torch.func.vmap(torch.func.grad(lambda x: model.lazy(x).sum()))(torch.ones(2, 3))
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(2, 4, 3):
        wrapped({"x": batch.chunk(world.size)[world.rank]}).square().mean().backward()
        optimizer.step()


@exhaustive
def test_watching_a_model_does_not_break_it(run_ranks):
    assert repr(run_ranks.compare(2, awkward)) == "<Recording of 2 steps>"
