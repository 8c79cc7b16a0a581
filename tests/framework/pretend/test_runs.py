"""Whole runs with pretend GPUs: scripts, gates, what is refused, and what the reports say."""

from pathlib import Path

import pytest

from pytest_c10d.backends import machine
from pytest_c10d.protocol import pretence

SCRIPTS = Path(__file__).with_name("scripts")
RESEARCH = str(SCRIPTS / "research.py")


@pytest.mark.parametrize(
    ("args", "status", "last"),
    [
        pytest.param(
            ["--nodes=2", "2", RESEARCH, "--global-rank"],
            *(1, "there is no cuda:1, since this process sees only cuda:0"),
            id="wrong index",
        ),
        pytest.param(
            ["2", RESEARCH, "--graph"],
            *(5, "NOT CHECKED: pretend GPUs cannot run torch.cuda.CUDAGraph (at research.py:16)"),
            id="a refusal that is caught",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            ["--like=1", "2", RESEARCH],
            *(0, "PASSED: it ran on 2 ranks, and trains as on 1 rank"),
            id="compared",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            ["--shake", "2", RESEARCH], 0, "PASSED", id="shaken", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_script(project, args, status, last):
    run = project.c10d_test("run", "--pretend-gpus", *args)
    assert (run.status, last in run.output.splitlines()[-1]) == (status, True), run.output
    assert "on pretend GPUs" in run.output.splitlines()[-1]
    assert "pretend/" not in run.output.replace("framework/pretend/", "")


@pytest.mark.exhaustive
def test_without_the_flag_a_few_lines_suggest_it(project):
    run = project.c10d_test("run", "2", RESEARCH)
    assert (run.status, "c10d-test run --pretend-gpus" in run.output) == (1, True), run.output
    assert len(run.output.splitlines()) < 30


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["accelerate", "fabric", "trainer"])
def test_a_library_takes_its_gpu_path(run_ranks, library, tmp_path):
    outputs = run_ranks.script(2, SCRIPTS / "libraries.py", library, tmp_path, pretend_gpus=True)
    told = [output.stdout.splitlines()[-1] for output in outputs]
    assert told == ["nccl cuda:0 True", "nccl cuda:1 True"]


GATED = """
import pytest, torch, torch.distributed as dist
from pytest_c10d import requires_nccl, skip_if_lt_x_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="a gate of its own")
on_nccl = pytest.mark.ranks(2, backend="nccl")

def test_plain():
    assert torch.ones(1).cuda().is_cuda

def test_graph():
    torch.cuda.CUDAGraph()

def test_kernel():
    import flash_attn

@on_nccl
@requires_nccl
@skip_if_lt_x_gpu(2)
def test_sum(world):
    dist.all_reduce(tensor := torch.ones(1, device=world.device))
    assert tensor.item() == torch.cuda.device_count() == 2

@on_nccl
def test_race(world):
    work = dist.all_reduce(tensor := torch.ones(1, device="cuda"), async_op=True)
    tensor + 1
    work.wait()

@on_nccl
def test_one_gpu():
    dist.all_reduce(torch.ones(1, device="cuda:0"))

@pytest.mark.ranks(2, backend="nccl", init=False)
def test_bound(world):
    place = {"rank": world.rank, "world_size": 2, "store": world.store}
    dist.init_process_group("nccl", device_id=world.device, **place)
    dist.all_reduce(torch.ones(1, device="cuda:0"))
"""


def test_gates_open_and_nothing_claims_more_than_it_did(project):
    project.write("test_gated.py", GATED)
    formats = [f"report.{kind}" for kind in ("json", "md", "html", "xml")]
    run = project.run("--c10d-pretend-gpus", "--c10d-report", ",".join(formats))
    told = {
        test["id"].partition("::")[2].partition("[")[0]: f"{test['outcome']}: {test}"
        for test in project.read("report.json")["tests"]
    }
    unbound = "tensor not on device passed to init_process_group"
    on_one_gpu = "Duplicate GPU detected" if machine.release() < (2, 15) else unbound
    wanted = {
        "test_plain": ("passed", "'pretend_gpus': True"),
        "test_graph": ("skipped", "cannot run torch.cuda.CUDAGraph (at test_gated.py:12)"),
        "test_kernel": ("skipped", "needs a real GPU: ModuleNotFoundError"),
        "test_sum": ("passed", "'pretend_gpus': True"),
        "test_race": ("failed", "still in flight"),
        "test_one_gpu": ("failed", on_one_gpu),
        "test_bound": ("failed", unbound),
    }
    for name, (outcome, words) in wanted.items():
        assert told[name].startswith(outcome) and words in told[name], told[name]
    for text in (run.output, *map(project.read, formats[1:])):
        assert "on pretend GPUs" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["mp.spawn", "subprocess"])
def test_adopted_and_watched_ranks_have_them_too(project, how):
    project.write(
        "test_theirs.py",
        f"""
        import subprocess, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, path, calls):
            dist.init_process_group("nccl", f"file://{{path}}", rank=rank, world_size=2)
            tensor = torch.ones(4, device=rank)
            dist.all_reduce(tensor if calls == "right" else tensor[::2])
            dist.destroy_process_group()

        def launch(path, calls):
            if {how!r} == "mp.spawn":
                return mp.spawn(work, (path, calls), 2)
            command = "import test_theirs; test_theirs.work({{}}, {{!r}}, {{!r}})".format
            ranks = [[sys.executable, "-c", command(n, path, calls)] for n in (0, 1)]
            assert [one.wait() for one in [*map(subprocess.Popen, ranks)]] == [0, 0]

        def test_right(tmp_path): launch(str(tmp_path / "store"), "right")
        def test_strided(tmp_path): launch(str(tmp_path / "store"), "strided")
        """,
    )
    run = project.run("--c10d-pretend-gpus", "--c10d-adopt")
    assert run.outcomes() == {"test_right": "passed", "test_strided": "failed"}, run.output
    assert "not contiguous" in run.output


@pytest.mark.exhaustive
def test_a_marker_can_opt_out_and_without_the_flag_nothing_is_loaded(project):
    project.write(
        "test_it.py",
        """
        import sys, pytest

        @pytest.mark.ranks(1, pretend_gpus=False)
        def test_it():
            assert "pytest_c10d.pretend" not in sys.modules
        """,
    )
    assert [project.run(*flag).status for flag in ([], ["--c10d-pretend-gpus"])] == [0, 0]


@pytest.mark.parametrize(
    "command",
    [
        ("pytest_c10d", "check", "nccl", "--pretend-gpus"),
        ("pytest", "--c10d-pretend-gpus", "--c10d-require=nccl"),
    ],
)
def test_what_promises_a_real_backend_refuses_the_flag(project, command):
    run = project.finish(project.module("-m", *command))
    assert (run.status, "a real backend" in run.output) == (4, True), run.output


@pytest.mark.parametrize(
    ("text", "is_a_limit"),
    [
        ("E   ModuleNotFoundError: No module named 'triton'", True),
        ("RuntimeError: x must be a CUDA tensor", True),
        ("ModuleNotFoundError: No module named 'tritonclient'", False),
        ('    check(x, "must be a CUDA tensor")\nE   assert 1 == 2', False),
        ("RuntimeError: No CUDA GPUs are available: CUDA_VISIBLE_DEVICES hides them all", False),
    ],
)
def test_only_an_error_that_needs_a_real_gpu_is_excused(text, is_a_limit):
    assert bool(pretence.limit_behind(text)) == is_a_limit
