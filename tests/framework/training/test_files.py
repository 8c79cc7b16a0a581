"""No launch sees an earlier launch's files, and none that we have changed overwrites the user's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import requires_gloo, skip_if_win32
from pytest_c10d.early.writes import SANDBOX
from pytest_c10d.tracing.files.sandbox import Sandbox

pytestmark = [requires_gloo, skip_if_win32("few users may make links there")]

THE_USERS = {"old.txt": "old", "runs/last.pt": "old", "runs/deep/log": "old", ".hidden/a/b": "old"}
WRITERS = [
    "open(PLACE / 'new.txt', 'w').write('new')",
    "open(PLACE / 'old.txt', 'r+').write('new')",
    "open(PLACE / '.hidden/a/b', 'w').write('new')",
    "os.makedirs(PLACE / 'a/b'); (PLACE / 'a/b/c').write_text('new')",
    "(PLACE / 'draft').write_text('new'); os.replace(PLACE / 'draft', PLACE / 'runs/last.pt')",
    "os.rename(PLACE / 'runs', PLACE / 'before'); os.mkdir(PLACE / 'runs')",
    "os.remove(PLACE / 'runs/deep/log'); shutil.rmtree(PLACE / 'runs')",
    "shutil.rmtree(PLACE / '.hidden')",
    "os.symlink('old.txt', PLACE / 'latest'); open(PLACE / 'latest', 'w').write('new')",
    "shutil.copy(PLACE / 'old.txt', PLACE / '../beside')",
]


def files_in(folder):
    paths = (path for path in folder.rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and p.read_text() for p in paths}


@pytest.fixture
def work(tmp_path):
    for name, text in THE_USERS.items():
        (path := tmp_path / "users/work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "users/work"


def write(sandbox, writer, folder, place="."):
    """Runs a writer in a real interpreter. Tells whether it ended well."""
    start = (
        "from pytest_c10d.early import writes; writes.watch()\n"
        f"import os, pathlib, shutil; PLACE = pathlib.Path({str(place)!r})\n"
    )
    env = os.environ | {SANDBOX: sandbox.variable(0, 0)}
    command = [sys.executable, "-c", start + writer]
    return subprocess.run(command, cwd=folder, env=env, timeout=60).returncode == 0


@pytest.mark.parametrize(
    "writer",
    [*WRITERS, "os.system('echo new > runs/last.pt')", "import tempfile; tempfile.TemporaryFile()"],
)
def test_a_mirror_takes_any_write_and_the_users_files_stay(work, tmp_path, writer):
    before = files_in(work.parent)
    sandbox = Sandbox.make(tmp_path / "runner/sandbox", protects=True)
    assert write(sandbox, writer, sandbox.mirror(work))
    assert (files_in(work.parent), sandbox.refusal()) == (before, "")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_runs_files_are_set_aside_and_put_back(work, tmp_path, writer):
    before = files_in(work.parent)
    sandbox = Sandbox.make(tmp_path / "runner/sandbox")
    assert write(sandbox, writer, work)
    after, aside = files_in(work.parent), sandbox.set_aside()
    assert files_in(work.parent) == before != after
    aside.undo()
    assert files_in(work.parent) == after


def resuming(world, path, save=torch.save):
    """Trains only if it finds no checkpoint."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    is_done = os.path.exists(path) and Path(path).read_bytes() != b"old"
    for batch in () if is_done else torch.rand(1, 4, 2):
        model(batch.chunk(world.size)[world.rank]).mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    if world.rank == 0:
        save(model.state_dict(), str(path))
    dist.barrier()


def with_safetensors(state, path):
    from safetensors.torch import save_file

    save_file(state, path)


def by_another_program(state, path):
    subprocess.run(["cp", sys.executable, path], check=True)


@pytest.mark.parametrize(
    ("path", "save"),
    [
        (".hidden/a/b", torch.save),
        pytest.param(".hidden/a/b", with_safetensors, marks=pytest.mark.exhaustive),
        pytest.param("{}/new.pt", torch.save, marks=pytest.mark.exhaustive),
    ],
)
def test_a_program_that_resumes_by_itself_is_compared(run_ranks, work, monkeypatch, path, save):
    monkeypatch.chdir(work)
    before = files_in(work)
    run_ranks.compare(2, resuming, path.format(work), save)
    assert files_in(work) == before


def test_a_checkpoint_that_cannot_be_spared_is_named(run_ranks, work):
    with pytest.raises(AssertionError, match=r"NOT CHECKED: it would overwrite .*runs/last\.pt\.$"):
        run_ranks.compare(2, resuming, work / "runs/last.pt")
    assert (work / "runs/last.pt").read_text() == "old"


@pytest.mark.exhaustive
def test_a_file_that_was_written_unseen_is_named_as_it_is_read(run_ranks, work):
    with pytest.raises(
        AssertionError, match=r"NOT CHECKED: it would read .*new\.pt, which an earl"
    ):
        run_ranks.compare(2, resuming, work / "new.pt", by_another_program)


SHAKEN = """
    import os, time

    import torch.distributed as dist

    def train(world):
        is_done = os.path.exists("saved")
        dist.barrier()
        if world.rank == 0 and not is_done:
            open("saved", "w").close()
        dist.barrier() if {} else time.sleep(0.3)
        open("saved").close()

    def test_it(run_ranks):
        run_ranks(2, train, shake=True)
"""


@pytest.mark.parametrize("has_barrier", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_each_run_of_a_shaken_test_starts_as_the_first_did(project, has_barrier):
    project.write("test_shaken.py", SHAKEN.format(has_barrier))
    run = project.run()
    assert run["test_it"].outcome == ("passed" if has_barrier else "failed"), run.output
    assert has_barrier or "fails when rank 0 is late" in run["test_it"].text
    assert (project.folder / "saved").exists() == has_barrier
