"""Other people's trainers, and rounding over many steps."""

from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_c10d import requires_gloo

pytestmark = requires_gloo

SCRIPTS = Path(__file__).parents[1] / "scenarios"


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["accelerate", "fabric", "trainer"])
def test_a_librarys_program_trains_like_one_process(run_ranks, library, tmp_path):
    def record(size, *bug):
        return run_ranks.record(size, SCRIPTS / "trainers.py", library, tmp_path, *bug)

    one = record(1)
    record(2).assert_trains_like(one)
    with pytest.raises(AssertionError, match="step 1: every gradient is 2x"):
        record(2, "--bug").assert_trains_like(one)


@pytest.mark.exhaustive
def test_ranks_that_each_train_alone_are_named(run_ranks, tmp_path):
    (tmp_path / "alone.py").write_text(
        "import os, torch\n"
        "torch.manual_seed(0)\n"
        "model = torch.nn.Linear(2, 2)\n"
        "model(torch.eye(2)[int(os.environ['WORLD_SIZE']) - 1]).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
    )
    run, reference = (run_ranks.record(size, tmp_path / "alone.py") for size in (2, 1))
    with pytest.raises(
        AssertionError, match="NOT CHECKED: the ranks of this run never formed a world"
    ):
        run.assert_trains_like(reference)


def long_training(world, kind, dtype, optimizer_name):
    torch.manual_seed(0)
    if kind == "transformer":
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        net = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(32, 32))
    else:
        net = nn.Sequential(*(it for _ in range(4) for it in (nn.Linear(32, 32), nn.ReLU())))
    model = nn.parallel.DistributedDataParallel(net)
    matrices = [one for one in net.parameters() if optimizer_name != "Muon" or one.dim() == 2]
    optimizer = getattr(torch.optim, optimizer_name)(matrices, 0.003)
    for _ in range(30):
        inputs, targets = torch.randn(2, 16, 8, 32).chunk(world.size, 1)[world.rank]
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            nn.functional.mse_loss(model(inputs).float(), targets).backward()
        optimizer.step()
        model.zero_grad()


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "Muon"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("kind", ["transformer", "relu"])
def test_many_steps_of_rounding_raise_no_alarm(run_ranks, kind, dtype, optimizer):
    run, reference = (run_ranks.record(n, long_training, kind, dtype, optimizer) for n in (2, 1))
    run.assert_trains_like(reference)
