"""`run_ranks.compare` on scripts in the shapes that public ones have, and with a bug in each."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from pytest_c10d import requires_gloo

pytestmark = [requires_gloo, pytest.mark.filterwarnings("ignore")]
exhaustive = pytest.mark.exhaustive

SCRIPTS = Path(__file__).parent / "scripts"
# For each script: what is changed to make the comparison fair; a text, the bug that replaces it,
# and what the report then says.
CASES = {
    "classify": (
        ["each sample has its own", "batch size is 2x", "dropout", "BatchNorm"],
        ("sampler = DistributedSampler(train)", "sampler = None", "train on the same samples"),
    ),
    "accumulate": (
        ["dropout", "bernoulli"],
        ("micro < accumulation - 1", "micro < 3", "replicas disagree"),
    ),
    "half": (
        ["batch size is 2x", "learning rate is 2x", "shuffles", "GradScaler"],
        ("seed=42)", "seed=dist.get_rank())", "train on each other's samples"),
    ),
    "accelerated": (
        ["batch size is 2x", "dropout"],
        ("**inputs), labels)", "**inputs), labels, reduction='sum')", "every gradient is 0.5x"),
    ),
    "averaged": (
        ["batch size is 2x", "dropout"],
        ("fn(0.9)", "fn(0.9**fabric.world_size)", "state outside the optimizer"),
    ),
    "trainer": (
        ["batch size is 2x", "dropout"],
        ("across_devices=True", "across_devices=False", "all gradients differ"),
    ),
    "sharded": (
        ["all ranks of both runs start from one seed", "batch size is 2x"],
        (
            "nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
            "own = [one.grad.to_local() for one in model.parameters()]\n"
            "    torch._foreach_mul_(own, 0.1 / nn.utils.get_total_norm(own))",
            "gradients differ",
        ),
    ),
    "by_hand": (
        [],
        ("dist.broadcast(parameter.data, 0)", "pass", "weights differ before the first step"),
    ),
    "streaming": (None, ("entropy(model(", "entropy(net(", "replicas disagree")),
    "recurrent": (
        ["batch size is 2x", "dropout"],
        ("lr=1e-3)", "lr=1e-3 * (1 + dist.get_rank()))", "rate or another setting"),
    ),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failure_of(compare, *args, **keywords):
    with pytest.raises(AssertionError) as caught:
        compare(*args, **keywords)
    return str(caught.value)


@exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name != "streaming"])
def test_a_correct_script_passes_unedited(run_ranks, capsys, name):
    run_ranks.compare(2, SCRIPTS / f"{name}.py")
    told, changes = capsys.readouterr().out, CASES[name][0]
    assert [change for change in changes if change not in told] == []
    assert ("batch size" in told) == ("batch size is 2x" in changes)
    assert list(Path().iterdir()) == []


@exhaustive
def test_a_script_whose_ranks_draw_their_own_batches_is_not_checked(run_ranks):
    told = failure_of(run_ranks.compare, 2, SCRIPTS / "streaming.py")
    assert told.endswith(
        "NOT CHECKED: the runs saw other samples: this run saw 16, the reference 8, and they "
        "share 8."
    )


@exhaustive
@pytest.mark.parametrize("name", CASES)
def test_a_script_with_a_bug_fails(run_ranks, name):
    right, wrong, wanted = CASES[name][1]
    text = (SCRIPTS / f"{name}.py").read_text()
    assert right in text
    Path("train.py").write_text(text.replace(right, wrong))
    told = failure_of(run_ranks.compare, 2, "train.py")
    assert wanted in told.partition("\n")[0] and "NOT CHECKED" not in told, told


class Noisy(nn.Module):
    def __init__(self, twists):
        super().__init__()
        self.twists = twists
        self.first = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.BatchNorm1d(3))
        self.attention = nn.MultiheadAttention(8, 2, 0.5, batch_first=True)
        self.recurrent = nn.GRU(8, 8, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        x = torch.dropout(self.first(x), 0.5, True)
        x = self.recurrent(self.attention(x, x, x, need_weights=False)[0])[0]
        x = F.alpha_dropout(x, training=True) * (torch.rand_like(x) > 0.3)
        return x * torch.randint_like(x, 2) if "random" in self.twists else x


def train(world, *twists):
    """The textbook's loop, with a batch size for each rank and dropout in many forms."""
    data = torch.randn(23 if "uneven" in twists else 24, 3, 4, generator=torch.Generator())
    model = DistributedDataParallel(Noisy(twists))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    is_sampled = world.size > 1 and "no sampler" not in twists
    sampler = DistributedSampler(data) if is_sampled else None
    order = torch.Generator().manual_seed(world.rank if "own order" in twists else 5)
    loader = DataLoader(data, 4, not is_sampled, sampler, generator=order)
    for step, batch in enumerate(loader):
        if "warm-up" in twists:
            optimizer.param_groups[0]["lr"] = min(0.1, 0.01 * (step + 1) * world.size)
        optimizer.zero_grad()
        model(batch.view(4, 3, 4) if "fixed" in twists else batch).square().mean().backward()
        optimizer.step()
    return step


def test_it_makes_a_fair_reference_and_says_how(run_ranks, capsys):
    run = run_ranks.compare(2, train)
    assert (run.results, repr(run)) == ([2, 2], "<Recording of 3 steps>")
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  both runs start from the same seeds",
        "  the reference's batch size is 2x the script's",
        "  dropout is off",
        "  the model's calls of rand, randn and bernoulli give their means",
        "  BatchNorm uses its running statistics",
        "  the reference shuffles as this run did",
        "  the files that they write are thrown away",
    ]


@pytest.mark.parametrize(
    ("twists", "headline", "is_checked"),
    [
        ("no sampler", "step 1: rank 0, rank 1 train on the same samples", True),
        pytest.param("no sampler+own order", "on each other's samples", True, marks=exhaustive),
        pytest.param("random", "draws random numbers", False, marks=exhaustive),
        pytest.param("warm-up", "the schedule may go by the batch size", False, marks=exhaustive),
        pytest.param("fixed", "the reference did not run to its end", False, marks=exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 21 else "",
)
def test_a_fault_is_told_from_what_cannot_be_compared(run_ranks, twists, headline, is_checked):
    told = failure_of(run_ranks.compare, 2, train, *twists.split("+"))
    assert headline in told.partition("\n")[0]
    assert bool(re.search(r"^NOT CHECKED: .*\.\Z", told, re.MULTILINE)) != is_checked


@exhaustive
@pytest.mark.parametrize(("size", "like"), [(3, 1), (4, 2), (2, 4), (2, 2)])
def test_other_sizes_get_the_same_global_batch(run_ranks, size, like):
    assert repr(run_ranks.compare(size, train, like=like, steps=1)) == "<Recording of 1 steps>"


@exhaustive
def test_a_samplers_padding_ends_the_comparison_and_the_summary_says_so(project):
    project.write("test_it.py", Path(__file__).read_text().partition("\ndef test_it_makes")[0])
    project.write(
        "test_padded.py",
        """
        from test_it import train

        def test_padded(run_ranks):
            run_ranks.compare(2, train, "uneven")
        """,
    )
    run = project.run("test_padded.py")
    run.assert_all_passed(1)
    assert "test_padded: not compared: anything from step 3 on, where a sampler" in run.output


@pytest.mark.parametrize("keywords", [{"like": 0}, {"steps": 1.5}, {"rtol": "1"}], ids=str)
def test_bad_keywords_are_refused_before_anything_runs(run_ranks, keywords):
    with pytest.raises(ValueError, match=f"^{next(iter(keywords))} is"):
        run_ranks.compare(2, "missing.py", **keywords)
