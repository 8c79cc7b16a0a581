"""Recordings of DDP programs: each kind of difference, and what must raise no alarm."""

import contextlib
import math

import expecttest
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

from pytest_c10d import RankFailure, requires_gloo
from pytest_c10d.training import storage

# torch warns of its own use of TorchScript as it imports ZeRO.
pytestmark = [requires_gloo, pytest.mark.filterwarnings("ignore:`torch.jit|The .grad attribute")]


def train(world, *twists):
    if "unseeded" not in twists:
        torch.manual_seed(0)
    middle = (
        nn.Dropout()
        if "dropout" in twists
        else nn.BatchNorm1d(8)
        if "norm" in twists
        else nn.ReLU()
    )
    net = nn.Sequential(nn.Linear(5, 8), middle, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    if "tied" in twists:
        net[4].weight = net[2].weight
    net[4].bias.requires_grad_("frozen" not in twists)
    if "ignored" in twists:
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["4.bias"])
    model = DistributedDataParallel(net)
    optimizers = optimizers_for(net, twists)
    if "wrapped" in twists:
        net[2] = checkpoint_wrapper(net[2])
        model = torch.compile(model, backend="aot_eager")
    if "scaled bias" in twists:
        net[0].bias.register_hook(lambda gradient: 3 * gradient)
    data = torch.Generator().manual_seed(1)
    for step in range(1, 4 + ("longer" in twists)):
        batch = torch.randn(8, 5, generator=data)
        mine = batch.chunk(world.size)[0 if "duplicated" in twists else world.rank]

        def closure(mine=mine, step=step):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in twists):
                loss = (net if "bypass" in twists else model)(mine).float().square().mean()
            loss = loss * (0.5 + world.rank) if "weighted" in twists else loss
            factor = world.size if "sum" in twists else 1.01 if "percent" in twists else 1
            (loss * (math.nan if "nan" in twists else factor if step > 1 else 1)).backward()

        if "closure" in twists:
            optimizers[0].step(closure)
            continue
        closure()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 1 + ("rate" in twists and step == 3)
            if not ("idle" in twists and step == 3 and world.rank == 1):
                optimizer.step()
    return world.rank


class Overshoots(torch.optim.Adam):
    def step(self):
        before = self.param_groups[0]["params"][0].clone()
        super().step()
        with torch.no_grad():
            self.param_groups[0]["params"][0].lerp_(before, -1.0)


def optimizers_for(net, twists):
    parameters = list(net.parameters())
    if "zero" in twists:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)]
    if "several" in twists:
        return [torch.optim.Adam(some, 0.01) for some in (parameters[:2], parameters[2:])]
    return [(Overshoots if "overshoots" in twists else torch.optim.Adam)(parameters, 0.01)]


@pytest.fixture(scope="module")
def one(run_ranks):
    return run_ranks.record(1, train)


@pytest.fixture(scope="module")
def two(run_ranks):
    return run_ranks.record(2, train)


def failure_of(run, reference, **options):
    with pytest.raises(AssertionError) as caught:
        run.assert_trains_like(reference, **options)
    return str(caught.value)


def test_two_ranks_train_like_one(one, two):
    two.assert_trains_like(one)
    assert two.results == [0, 1]


@pytest.mark.parametrize(
    "twist",
    [
        "zero",
        "several",
        "closure",
        "autocast",
        pytest.param("wrapped", marks=pytest.mark.exhaustive),
    ],
)
def test_other_ways_to_take_the_same_steps(run_ranks, one, twist):
    reference = run_ranks.record(1, train, twist) if twist == "autocast" else one
    run_ranks.record(2, train, twist).assert_trains_like(reference)


def test_the_report_of_a_wrong_scale(run_ranks, one):
    told = failure_of(run_ranks.record(2, train, "sum"), one)
    headline, table, line, advice = told.split("\n\n")
    assert headline == "step 2: every gradient is 2x the reference's."
    assert table.splitlines()[1].split() == ["0.weight", "1", "2x"]
    assert line.startswith("Step 2 is at test_data_parallel.py:") and line.endswith(
        "optimizer.step()"
    )
    assert "a sum in place of a mean" in advice


@pytest.mark.parametrize(
    ("twists", "told"),
    [
        ("unseeded", "step 1: the weights differ before the first step"),
        ("percent", "step 2: every gradient is 1.01x"),
        ("sum+autocast", "step 2: every gradient is 2x"),
        ("sum+closure", "step 2: every gradient is 2x"),
        ("scaled bias", "step 1: only these parameters' gradients differ: 0.bias."),
        ("duplicated", "step 1: rank 0, rank 1 train on the same samples"),
        ("weighted", "step 1: all gradients differ, from equal weights"),
        (
            "bypass",
            "step 1: replicas disagree with each other: the gradients differ",
        ),
        (
            "rate",
            "step 3: the gradients agree, and the optimizer's rate",
        ),
        ("rate+zero", "lr of 0.weight is 0.02"),
        (
            "overshoots",
            "step 1: the gradients and the optimizer's state agree, and the new",
        ),
        (
            "frozen",
            "step 1: a parameter is on one side only: only the reference has updated 4.b",
        ),
        ("longer", "This run took 4 steps, and the reference 3."),
        ("idle", "step 3: the ranks took unequal counts of steps: in this run, rank 1 never"),
    ],
    ids=lambda text: text if len(text) < 15 else "",
)
def test_each_kind_of_difference_is_named(run_ranks, one, twists, told):
    assert told in failure_of(run_ranks.record(2, train, *twists.split("+")), one)


@pytest.mark.parametrize(("twist", "module"), [("dropout", "Dropout"), ("norm", "BatchNorm1d")])
def test_some_modules_keep_other_sizes_from_being_compared(run_ranks, twist, module):
    told = failure_of(*(run_ranks.record(size, train, twist) for size in (2, 1)))
    assert told.startswith(f"step 1: the runs cannot be compared: module 1, a {module},")


def test_nothing_passes_for_lack_of_anything_to_compare(run_ranks, one):
    diverged, idle = run_ranks.record(1, train, "nan"), run_ranks.record(1, lambda world: None)
    assert "NaN" in failure_of(diverged, diverged)
    assert "took no optimizer steps" in failure_of(idle, idle)
    assert "nothing was compared" in failure_of(one, one, ignore="*")


def test_ignore_and_rtol_excuse_what_they_name(run_ranks, one):
    run = run_ranks.record(2, train, "percent")
    run.assert_trains_like(one, rtol=0.05)
    assert "1.01x" in failure_of(run, one, ignore="0, 2.weight")
    with pytest.raises(ValueError, match=r"names no parameter of 0\.weight"):
        run.assert_trains_like(one, ignore=["module.0"])
    with pytest.raises(ValueError, match="rtol"):
        run.assert_trains_like(one, rtol=-1)


def test_a_tie_that_is_lost_is_named(run_ranks):
    tied = run_ranks.record(1, train, "tied")
    run_ranks.record(2, train, "tied").assert_trains_like(tied)
    assert "2.weight on rank 0 and 4.weight on rank 0" in failure_of(
        run_ranks.record(1, train), tied
    )


def sharded_by_hand(world):
    torch.manual_seed(0)
    model = nn.ParameterDict(
        {"bias": torch.zeros(1), "rows": torch.randn(4, 3).chunk(world.size)[world.rank].clone()}
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (model["rows"].sum() + model["bias"].sum()).backward()
    optimizer.step()


def test_a_tensor_that_is_sharded_by_hand_is_an_error_unless_ignored(run_ranks):
    run, reference = (run_ranks.record(size, sharded_by_hand) for size in (2, 1))
    assert "sharded by hand: the weight of rows is [2, 3], and [4, 3]" in failure_of(run, reference)
    run.assert_trains_like(reference, ignore=["rows"])


def two_models(world, wrong_step=None):
    torch.manual_seed(0)
    models = [DistributedDataParallel(nn.Linear(2, 2)) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    for step in (1, 2):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            is_wrong = step == wrong_step and model is models[1]
            (model(torch.ones(2)).sum() * (1 + is_wrong)).backward()
            optimizer.step()


def test_two_models_with_the_same_names_share_a_step(run_ranks):
    told = failure_of(run_ranks.record(2, two_models, 2), run_ranks.record(1, two_models))
    assert told.startswith("step 2: only these parameters' gradients differ: model2.weight,")


def test_traffic_is_a_stable_table(two):
    expecttest.assert_expected_inline(
        two.traffic(step=3),
        """\
group    operation   dtype    ranks  calls  bytes
default  all_reduce  float32  0-1    1      768""",
    )
    assert {call.step for call in two.calls} == {1, 2, 3}
    assert (two + two).traffic(step=6) == two.traffic(step=3)
    with pytest.raises(ValueError, match="count from 1, and there are 3"):
        two.traffic(step=0)


def test_recording_adds_no_call(run_ranks):
    def count(world):
        train(world)
        return dist.group.WORLD._get_sequence_number_for_group()

    assert run_ranks.record(2, count, diagnose=False).results == run_ranks(2, count)


def test_a_recording_that_outgrows_its_limit_is_refused(run_ranks):
    def large(world):
        storage.MOST_BYTES = 2**24
        model = nn.Linear(1000, 1000)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with contextlib.suppress(Exception):
            for _ in range(1000):
                model(torch.randn(1000)).sum().backward()
                optimizer.step()

    with pytest.raises(RankFailure, match=r"which is its limit.*Shrink the model"):
        run_ranks.record(1, large)


@pytest.mark.parametrize("rules", ["replicas", "nccl,replicas"])
def test_the_rule_names_a_drift(run_ranks, rules):
    with pytest.raises(RankFailure) as caught:
        run_ranks(2, train, "bypass", rules=rules)
    told = str(caught.value)
    assert told.startswith(
        "replicas have drifted: after step 1, 0.weight differs between ranks 0 and 1"
    )
    assert "optimizer.step()" in told


def test_the_rule_names_a_rank_that_leaves_out_the_last_step(run_ranks):
    with pytest.raises(RankFailure, match=r"(?s)after step 3.*rank 1 never took that step"):
        run_ranks(2, train, "idle", rules="replicas")


def test_the_rule_is_off_by_default(run_ranks):
    assert run_ranks(2, train, "bypass", rules="nccl") == [0, 1]


@pytest.mark.ranks(2, rules="nccl,replicas", isolation="group")
@pytest.mark.parametrize("twist", ["norm", "ignored", "zero"])
def test_the_rule_allows_what_was_never_promised(world, twist):
    assert train(world, twist) == world.rank


def uneven(world):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with model.join():
            for step in range(1 + 2 * world.rank):
                optimizer.zero_grad()
                model(torch.full((2,), 1.0 + step + world.rank)).square().sum().backward()
                optimizer.step()


def test_replicas_may_differ_inside_a_join(run_ranks):
    run = run_ranks.record(2, uneven, rules="replicas")
    run.assert_trains_like(run)
    assert repr(run) == "<Recording of 6 steps>"
