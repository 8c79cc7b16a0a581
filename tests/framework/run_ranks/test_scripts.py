"""A script is a new interpreter, with what torchrun would give it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time

import pytest

from pytest_c10d import RankCrash, RankFailure, RankHang

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")

TELLS = """
    import sys
    modules = sorted(sys.modules)
    import json, os, tempfile, warnings
    warnings.warn("look here")
    print(json.dumps({
        "path": sys.path, "argv": sys.argv, "python": sys.orig_argv[1:], "file": __file__,
        "builtins": type(__builtins__).__name__, "temp": tempfile.gettempdir(),
        "hash seed": os.getenv("PYTHONHASHSEED"), "modules": modules,
    }))
"""
SAVES_ON_A_SIGNAL = """
    import os, pathlib, signal, sys, time

    def save(number, frame):
        time.sleep(0.2)
        pathlib.Path("saved" + os.environ["RANK"]).write_text(signal.Signals(number).name)
        sys.exit(0)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, save)
    pathlib.Path("ready" + os.environ["RANK"]).touch()
    if sys.argv[1:] == [os.environ["RANK"]]:
        while not os.path.exists("ready0"):
            time.sleep(0.01)
        raise ValueError("the cause")
    time.sleep(600)
"""
STARTS_ITS_OWN_RANKS = """
    import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

    def work(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1))
        if sys.argv[1] == "stuck":
            dist.recv(torch.ones(1), 1 - rank)
        dist.destroy_process_group()

    if __name__ == "__main__":
        print("started")
        mp.start_processes(work, nprocs=2, start_method=sys.argv[2])
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    def write(text, name="job/train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    monkeypatch.chdir(tmp_path)
    return write


def test_it_starts_as_python_starts_it(run_ranks, script):
    words = [script(TELLS), "a b"]
    real = subprocess.run([sys.executable, "-u", *words], capture_output=True, timeout=60)
    [output] = run_ranks.script(1, *words)
    wanted, told = json.loads(real.stdout), json.loads(output.stdout)
    # Any other would hide a namesake beside the script.
    added = set(told.pop("modules")) - set(wanted.pop("modules")) - set(sys.builtin_module_names)
    assert {name.partition(".")[0] for name in added} == {"pytest_c10d"}
    assert told == wanted
    assert told["temp"] == tempfile.gettempdir()
    assert "UserWarning: look here" in output.stderr


def test_it_cannot_import_from_pytests_path(run_ranks, script, monkeypatch, tmp_path):
    script("", "mylib.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RankFailure, match="ModuleNotFoundError: No module named 'mylib'"):
        run_ranks.script(2, script("import mylib"))


def test_a_module_beside_it_hides_pythons(run_ranks, script):
    script("", "job/tokenize.py")
    with pytest.raises(RankFailure):
        run_ranks.script(2, script("import torch"))


@pytest.mark.xfail(raises=LookupError, strict=True)
def test_an_xfail_mark_covers_its_exception(run_ranks, script):
    run_ranks.script(2, script("{}['missing']"))


def test_its_deadline_shows_where_it_is(run_ranks, script):
    with pytest.raises(RankHang, match=r"(?s)deadline of 1 s passed.*time\.sleep\(600\)"):
        run_ranks.script(1, script("import time, torch\ntime.sleep(600)"), timeout=1)


@pytest.mark.exhaustive
def test_a_rank_that_never_joins_is_named(run_ranks, script):
    text = """
        import os, torch.distributed as dist
        if os.environ["RANK"] == "0":
            dist.init_process_group("gloo")
    """
    with pytest.raises(RankHang, match="deadlock: rank 1 did not make the init_process_group"):
        run_ranks.script(2, script(text))


def test_a_crash_is_a_crash(run_ranks, script):
    with pytest.raises(RankCrash, match="rank 0 exited with code 3"):
        run_ranks.script(1, script("raise SystemExit(3)"))


@posix_only
def test_the_rest_get_sigterm_once_one_has_failed(run_ranks, script, tmp_path):
    with pytest.raises(RankFailure, match="ValueError: the cause"):
        run_ranks.script(2, script(SAVES_ON_A_SIGNAL), 1)
    assert (tmp_path / "saved0").read_text() == "SIGTERM"


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_the_commands_signal_is_passed_on(project, name):
    project.write("train.py", SAVES_ON_A_SIGNAL)
    process = project.module("-m", "pytest_c10d", "run", "2", "train.py")
    while len(list(project.folder.glob("ready*"))) < 2:
        assert process.poll() is None, project.finish(process).output
        time.sleep(0.02)
    process.send_signal(signal.Signals[name])
    assert project.finish(process).status != 0
    assert [project.read(f"saved{rank}") for rank in (0, 1)] == [name] * 2


@pytest.mark.exhaustive
def test_it_reads_the_commands_stdin(script):
    command = [sys.executable, "-m", "pytest_c10d", "run", "1", script("print('got', input())")]
    done = subprocess.run(command, input="a line", capture_output=True, text=True, timeout=120)
    assert "[rank 0] got a line" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("fork", marks=pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")),
        pytest.param("spawn", marks=pytest.mark.exhaustive),
    ],
)
def test_ranks_that_it_starts_itself_are_diagnosed(run_ranks, script, method):
    [output] = run_ranks.script(1, script(STARTS_ITS_OWN_RANKS), "right", method)
    # In torch 2.10, gloo prints a line as it connects.
    own = [line for line in output.stdout.splitlines() if "[Gloo]" not in line]
    assert own == ["started"]
    with pytest.raises(RankHang, match=r"(?s)deadlock: a circle.*train\.py:8"):
        run_ranks.script(1, script(STARTS_ITS_OWN_RANKS), "stuck", method)
