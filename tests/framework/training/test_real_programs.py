"""Scripts and `c10d-test run`, other people's trainers, and rounding over many steps."""

import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from pytest_c10d import requires_gloo

pytestmark = requires_gloo

SCRIPTS = Path(__file__).parents[1] / "scenarios"
SCRIPT = """
    import os, sys, time
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    print("arguments", sys.argv[1:], "on node", os.environ["GROUP_RANK"], "as", os.getpid())
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loss = model(torch.randn(4, 2).chunk(dist.get_world_size())[dist.get_rank()]).square()
    (loss.sum() if "--sum" in sys.argv else loss.mean()).backward()
    optimizer.step()
    if "--stuck" in sys.argv and dist.get_rank() == 0:
        dist.barrier()
    if "--sleep" in sys.argv:
        time.sleep(600)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def with_script(project):
    project.write("train.py", SCRIPT)
    return project


def test_run_names_a_wrong_scale_and_streams_each_ranks_output(with_script):
    options = ["--like", "1", "--nodes=2", "--c10d-rules", "nccl,replicas"]
    run = with_script.c10d_test("run", *options, "2", "train.py", "--sum", "--like", "--", "a b")
    assert run.status == 1, run.output
    assert "[rank 1] arguments ['--sum', '--like', '--', 'a b'] on node 1" in run.output
    assert "step 1: every gradient is 0.5x the reference's" in run.output
    assert "train.py:12: optimizer.step()" in run.output
    assert "running.py" not in run.output and "traceback" not in run.output


@pytest.mark.exhaustive
def test_run_passes_a_right_script(with_script):
    run = with_script.c10d_test("run", "--like", "1", "2", "train.py")
    assert run.status == 0, run.output
    assert run.output.endswith("PASSED: it ran on 2 ranks, and trains as on 1 rank.\n")


@pytest.mark.exhaustive
def test_run_diagnoses_and_gives_a_command_that_repeats_it(with_script):
    run = with_script.c10d_test("run", "--c10d-timeout", "60", "2", "train.py", "--stuck")
    assert (run.status, "rank 0 waits in barrier" in run.output) == (1, True), run.output
    command = run.output.partition("Reproduce with: c10d-test ")[2].splitlines()[0]
    assert command == "run --c10d-timeout=60 --c10d-seed=0 2 train.py --stuck"
    assert "rank 0 waits in barrier" in with_script.c10d_test(*shlex.split(command)).output


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGINT to send")
@pytest.mark.exhaustive
def test_ctrl_c_leaves_nothing_behind(with_script):
    before = set(os.listdir(with_script.temp))
    process = with_script.python("-m", "pytest_c10d", "run", "--like=2", "2", "train.py", "--sleep")
    lines = (line for line in process.stdout if "arguments" in line)
    ranks = [psutil.Process(int(next(lines).split()[-1])) for _ in range(2)]
    process.send_signal(signal.SIGINT)
    assert with_script.finish(process).status == 2
    assert not any(rank.is_running() for rank in ranks)
    assert set(os.listdir(with_script.temp)) - before <= {"reports.jsonl"}


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["2", "missing.py"], "there is no script at missing.py"),
        (["0", "train.py"], "give a whole number from 1 up"),
        (["--nodes=3", "2", "train.py"], "does not divide 2 ranks"),
        (["--c10d-rules=replica", "2", "train.py"], "did you mean 'replicas'"),
        (["--c10d-rule=nccl", "2", "train.py"], "has no option --c10d-rule"),
    ],
)
@pytest.mark.exhaustive
def test_run_refuses_bad_input(with_script, args, told):
    run = with_script.c10d_test("run", *args)
    assert run.status > 1 and told in run.output, run.output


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
    with pytest.raises(AssertionError, match="made no distributed call"):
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
    for _ in range(10 if dtype and kind == "relu" else 30):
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
