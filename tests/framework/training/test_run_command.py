"""`c10d-test run`: its command line, and its three verdicts."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from pytest_c10d import requires_gloo
from pytest_c10d.cli import run_arguments
from pytest_c10d.errors import Misuse

pytestmark = requires_gloo
exhaustive = pytest.mark.exhaustive

SCRIPT = """
    import os, sys, time
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    print("arguments", sys.argv[1:], "on node", os.environ["GROUP_RANK"], "as", os.getpid())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    batch = torch.arange(8.0).view(4, 2).chunk(dist.get_world_size())[dist.get_rank()]
    for _ in range(10**9 if "--endless" in sys.argv else 1):
        loss = model(batch).square()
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


def last_line(run):
    return run.output.splitlines()[-1]


def test_run_names_a_wrong_scale_and_streams_each_ranks_output(with_script):
    options = ["--like", "1", "--nnodes=2", "--nproc_per_node", "1", "--rules", "nccl,replicas"]
    run = with_script.c10d_test("run", *options, "train.py", "--sum", "--like", "--", "--c10d-x y")
    assert run.status == 1, run.output
    assert "[rank 1] arguments ['--sum', '--like', '--', '--c10d-x y'] on node 1" in run.output
    assert "--c10d-x y follows the script" in run.output
    assert "train.py:13: optimizer.step()" in run.output
    assert "running.py" not in run.output and "traceback" not in run.output
    assert last_line(run) == "FAILED: step 1: every gradient is 0.5x the reference's. 1 warning."


@exhaustive
def test_run_stops_and_passes_a_right_module(with_script):
    options = ["--like", "1", "--like-args", "--only here", "--steps", "3", "--nproc-per-node=2"]
    run = with_script.c10d_test("run", "--standalone", *options, "-m", "train", "--endless")
    assert run.status == 0, run.output
    assert run.output.count("['--endless', '--only', 'here']") == 1
    assert last_line(run) == "PASSED: it ran on 2 ranks, and trains as on 1 rank."


@pytest.mark.parametrize(
    "text",
    [
        "print('no GPU, so each trains alone')",
        pytest.param(
            "import torch.distributed as d\n"
            "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)\n"
            "d.barrier()",
            marks=exhaustive,
        ),
    ],
    ids=["no group", "worlds of one"],
)
def test_ranks_that_never_meet_are_not_checked(project, text):
    project.write("alone.py", text)
    run = project.c10d_test("run", "2", "alone.py")
    assert run.status == 5, run.output
    assert last_line(run).startswith("NOT CHECKED: the ranks never formed a world of 2")


@exhaustive
def test_run_diagnoses_and_gives_a_command_that_repeats_it(with_script):
    run = with_script.c10d_test("run", "--c10d-timeout", "60", "2", "train.py", "--stuck")
    assert (run.status, "rank 0 waits in barrier" in run.output) == (1, True), run.output
    command = run.output.partition("Reproduce with: c10d-test ")[2].splitlines()[0]
    assert command == "run --c10d-timeout=60 --c10d-seed=0 2 train.py --stuck"
    assert "rank 0 waits in barrier" in with_script.c10d_test(*shlex.split(command)).output


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGINT to send")
@exhaustive
def test_ctrl_c_leaves_nothing_behind(with_script):
    before = set(os.listdir(with_script.temp))
    process = with_script.python("-m", "pytest_c10d", "run", "--like=2", "2", "train.py", "--sleep")
    lines = (line for line in process.stdout if "arguments" in line)
    ranks = [psutil.Process(int(next(lines).split()[-1])) for _ in range(2)]
    process.send_signal(signal.SIGINT)
    assert with_script.finish(process).status == 2
    assert not any(rank.is_running() for rank in ranks)
    assert set(os.listdir(with_script.temp)) - before <= {"reports.jsonl"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no terminal to hang up")
@exhaustive
def test_a_closed_terminal_leaves_nothing_behind(with_script):
    import fcntl
    import termios

    def take_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    before = set(os.listdir(with_script.temp))
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "pytest_c10d", "run", "--like=1", "2", "train.py", "--endless"]
    with subprocess.Popen(
        command,
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        cwd=with_script.folder,
        env=with_script.environment(),
        start_new_session=True,
        preexec_fn=take_the_terminal,
    ) as process:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal:
            next(line for line in terminal if b"arguments" in line)
            assert list(with_script.temp.glob("c10d-*/run/*/recording-*"))
        assert process.wait(60) != 0
    left = set(os.listdir(with_script.temp)) - before
    assert [name for name in left if not name.startswith("torchinductor")] == []


def parsed(line):
    return run_arguments.parse(shlex.split(line.replace("SCRIPT", shlex.quote(__file__))))


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("4 SCRIPT -m --steps 3", {"size": 4, "args": ["-m", "--steps", "3"], "steps": None}),
        ("4 --nodes 2 SCRIPT", {"size": 4, "nodes": 2}),
        ("SCRIPT 4", {"size": 1, "args": ["4"]}),
        ("--nnodes=1:2 --nproc_per_node=3 SCRIPT", {"size": 6, "nodes": 2}),
        ("--nproc-per-node CPU SCRIPT", {"size": os.cpu_count()}),
        ("--rdzv_backend c10d --master-port=1 -t 3 --module a.b", {"script": "a.b", "size": 1}),
        ("--like 1 --like_args='-a \"b c\"' 2 SCRIPT", {"like_args": ["-a", "b c"]}),
        ("--like 1 --like-args --x 2 SCRIPT --like-args y", {"args": ["--like-args", "y"]}),
        ("--shake --c10d-seed 3 2 -- SCRIPT", {"for_pytest": ["--c10d-shake", "--c10d-seed=3"]}),
    ],
)
def test_run_takes_torchruns_command_line(line, wanted):
    launch = parsed(line)
    assert {name: getattr(launch, name) for name in wanted} == wanted
    again = run_arguments.parse([*launch.command[2:], *launch.for_pytest, *launch.operands])
    assert again == launch


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("2 missing.py", "there is no script at missing.py"),
        ("0 SCRIPT", "give a whole number from 1 up"),
        ("--nodes=3 2 SCRIPT", "does not divide 2 ranks"),
        ("--c10d-rule=nccl 2 SCRIPT", "has no option --c10d-rule"),
        ("--nproc-per-node 2 2 SCRIPT", "and not both"),
        ("--rtol 0.1 2 SCRIPT", "give --like too"),
    ],
)
def test_run_refuses_bad_input(line, told):
    with pytest.raises(Misuse, match=told):
        parsed(line)


def test_the_help_shows_only_what_applies(capsys):
    with pytest.raises(SystemExit):
        parsed("--help")
    shown = capsys.readouterr().out
    assert "--nproc-per-node" in shown and "--shake" in shown
    assert not any(name in shown for name in ("isolation", "adopt", "preload", "--rdzv"))
