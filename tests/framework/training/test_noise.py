"""Rounding raises no alarm, and no wrong gradient passes in silence.

SEEDS=200 draws more models.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_c10d import requires_gloo
from pytest_c10d.training import gaps, recording
from pytest_c10d.training.noise import Noise

SEEDS = range(int(os.environ.get("SEEDS", 2)))
STEPS = {"relu": 10, "transformer": 4}
FACTORS = (0, 2, -1)
FLOAT32, BFLOAT16 = (torch.finfo(dtype).eps for dtype in (torch.float32, torch.bfloat16))


class Transformer(nn.Module):
    """Its q and k have small gradients, and that of k's bias is all rounding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.norm = nn.RMSNorm(32)
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32, name == "k") for name in "qkvo")
        self.up = nn.Linear(32, 64, bias=False)
        self.down = nn.Linear(64, 32, bias=False)
        self.head = nn.Linear(32, 64, bias=False)
        for one in self.parameters():
            if one.dim() == 2:
                nn.init.normal_(one, std=0.02)

    def forward(self, tokens):
        x = self.embed(tokens)
        normed = self.norm(x)
        q, k, v = (
            f(normed).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return self.head(F.rms_norm(x + self.down(F.relu(self.up(x))), (32,))).flatten(0, 1)


def draw(kind, seed):
    """Gives a model, its batches, and which layers are cut by column and by row."""
    torch.manual_seed(seed)
    if kind == "relu":
        layers = (nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        batches = zip(torch.randn(10, 16, 32), torch.randint(10, (10, 16)), strict=True)
        return nn.Sequential(*layers), list(batches), ["0"], ["2"]
    batches = [(rows[:, :-1], rows[:, 1:]) for rows in torch.randint(64, (4, 8, 17))]
    return Transformer(), batches, ["q", "k", "v", "up"], ["o", "down"]


def bug_of(kind, number):
    """Gives each parameter in turn each factor."""
    names = [name for name, _ in draw(kind, 0)[0].named_parameters()]
    return names[number % len(names)], FACTORS[(number + number // len(names)) % len(FACTORS)]


def train_each(world, kind, autocast, layout=None, bugs=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (world.size,))
    for seed in SEEDS:
        model, batches, by_column, by_row = draw(kind, seed)
        if layout == "tp":
            plan = dict.fromkeys(by_column, parallel.ColwiseParallel())
            plan |= dict.fromkeys(by_row, parallel.RowwiseParallel())
            parallel.parallelize_module(model, mesh, plan, src_data_rank=None)
        wrapped = nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for batch in batches:
            inputs, targets = (
                one.chunk(2)[world.rank] if layout == "ddp" else one for one in batch
            )
            with torch.autocast("cpu", enabled=autocast):
                F.cross_entropy(wrapped(inputs), targets.flatten()).backward()
            if bugs:
                model.get_parameter(bugs[seed][0]).grad.mul_(bugs[seed][1])
            optimizer.step()
            optimizer.zero_grad()


@requires_gloo
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param("relu", "float32", marks=pytest.mark.exhaustive),
        pytest.param("transformer", "float32", marks=pytest.mark.exhaustive),
        ("relu", "bfloat16"),
        ("transformer", "bfloat16"),
    ],
)
def test_no_right_run_fails_and_no_wrong_one_passes_in_silence(run_ranks, kind, dtype):
    def record(size, *args):
        whole = run_ranks.record(size, train_each, kind, dtype == "bfloat16", *args, timeout=900)
        return [whole[STEPS[kind] * seed : STEPS[kind] * (seed + 1)] for seed in SEEDS]

    def outcomes(runs):
        pairs = zip(runs, references, strict=True)
        return [recording.outcome_of(run, reference, None, ()) for run, reference in pairs]

    references, bugs = record(1), [bug_of(kind, seed + 2) for seed in SEEDS]
    for layout in ("ddp", "tp"):
        assert [one.difference for one in outcomes(record(2, layout)) if one.difference] == []
        only_listed = []
        for (name, _), outcome in zip(bugs, outcomes(record(2, layout, bugs)), strict=True):
            if outcome.difference:
                assert outcome.difference.is_a_fault
            else:
                assert name in outcome.not_compared[0]
                only_listed.append(name)
        # Nothing depends on that bias, so there is no bug to find.
        assert set(only_listed) <= {"k.bias"}


def judged(noise, epsilon, change):
    """One step of three gradients from equal weights. The last is a thousandth of the others."""
    source = torch.Generator().manual_seed(len(noise.scales))
    sizes = {"first": 1, "last": 1, "small": 1e-3}
    theirs = {name: size * torch.randn(16, 8, generator=source) for name, size in sizes.items()}
    ours = {name: one * (1 + epsilon * torch.randn(16, 8)) for name, one in theirs.items()}
    change(ours)
    weights = {name: gaps.between(one, one) for name, one in theirs.items()}
    gradients = {name: gaps.between(ours[name], theirs[name]) for name in theirs}
    return noise.judge(weights, gradients, epsilon)


def test_one_flip_is_listed_and_the_same_error_in_all_rows_fails():
    noise = Noise(None)
    assert judged(noise, FLOAT32, lambda ours: ours["first"][3].add_(0.1)) is None
    assert noise.unsure == ["first"]
    wrong = judged(Noise(None), FLOAT32, lambda ours: ours["first"].add_(0.025))
    assert (wrong.kind, wrong.names) == ("some gradients", ["first"])


def test_kinks_do_not_excuse_an_error_in_every_gradient():
    def shift(*names):
        return lambda ours: [ours[name].add_(0.08) for name in names]

    assert judged(Noise(None), BFLOAT16, shift("first")) is None
    assert judged(Noise(None), BFLOAT16, shift("first", "last")).kind == "all gradients"


@pytest.mark.parametrize(("rows", "kind"), [(3, None), (12, "all gradients")])
def test_flips_after_the_last_layer_move_every_gradient_but_few_of_its_rows(rows, kind):
    def flip(ours):
        ours["first"].add_(0.08)
        ours["last"][:rows].add_(0.2)

    found = judged(Noise(None), BFLOAT16, flip)
    assert (found and found.kind) == kind


@pytest.mark.parametrize("factor", FACTORS)
def test_a_small_gradient_is_listed_until_its_factor_has_stayed(factor):
    noise = Noise(None)
    for _ in range(2):
        assert judged(noise, BFLOAT16, lambda ours: ours["small"].mul_(factor)) is None
        assert noise.unsure == ["small"]
    assert judged(noise, BFLOAT16, lambda ours: ours["small"].mul_(factor)).names == ["small"]


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2**20 + 7, 2), (2, 2**20 + 6)], ids=str)
def test_a_gap_is_the_same_in_however_many_parts(shape):
    ours, theirs = torch.randn(2, *shape)
    gap = gaps.between(ours, theirs)
    assert gap.distance == pytest.approx(float((ours.double() - theirs).norm()))
    assert gap.norm == pytest.approx(float(theirs.double().norm()))
    assert gaps.agreeing(ours, ours).sum() == ours.numel()
