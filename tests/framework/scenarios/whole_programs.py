"""Scripts and adopted processes, which start and end as Python does. Run it with --c10d-adopt."""

import contextlib
import ctypes
import gzip
import os
import sys
import textwrap
import threading
import time

import pytest
import torch
import torch.multiprocessing as mp

from pytest_c10d import RankCrash

torch.set_default_dtype(torch.float64)
FLAVOUR = os.environ.get("FLAVOUR")
IMPORT_THIS = f"sys.path.append({os.path.dirname(__file__)!r}); import {__name__} as module"
HEAD = """\
import atexit, gzip, logging.handlers, multiprocessing, os, sys, threading, time, weakref
path = sys.argv[1]
def save(delay=0.3):
    time.sleep(delay)
    with open(path, "w") as file:
        file.write("kept")
"""
KEPT_BY_PYTHON = {
    "child": "multiprocessing.get_context('fork').Process(target=save).start()",
    "log": "log = logging.handlers.MemoryHandler(9, target=logging.FileHandler(path))\n"
    "logging.root.addHandler(log); logging.warning('kept')",
    "finalizer": "weakref.finalize(sys, save, 0)",
    "gzip": "file = gzip.open(path, 'wt'); file.write('kept'); del save",
    "file": "file = open(path, 'w'); file.write('kept'); del save",
    "thread": "threading.Thread(target=save).start()",
}


@pytest.fixture
def launch(run_ranks, tmp_path):
    def launch(text, size=1):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(text))
        outputs = run_ranks.script(size, tmp_path / "train.py", tmp_path / "out")
        return [output.stdout.strip() for output in outputs]

    return launch


def test_passes_without_what_the_tests_did_to_torch(launch):
    assert launch("import torch; print(torch.get_default_dtype())") == ["torch.float32"]


def test_passes_with_the_projects_modules_loaded_afresh(launch, monkeypatch):
    monkeypatch.setenv("FLAVOUR", "mint")
    assert launch(f"{IMPORT_THIS}; print(module.FLAVOUR)", 2) == ["mint"] * 2


def test_passes_without_what_an_earlier_script_has_imported(launch):
    look = "print(hasattr(torch.distributed, 'launcher'))"
    for _ in range(2):
        assert launch(f"import torch.distributed.launcher; {look}") == ["True"]
        assert launch(f"import torch; {look}") == ["False"]


def test_passes_with_other_seeds_for_each_rank_and_launch(launch):
    text = "import torch; print(torch.rand(2).tolist(), hash('text'))"
    first, second = ([line.rpartition(" ") for line in launch(text, 2)] for _ in range(2))
    assert len({drawn for drawn, _, _ in first + second}) == 4
    assert first[1][2] != first[0][2] != second[0][2]


def test_passes_with_the_keys_of_the_first_init_in_the_second(launch):
    text = """
        import torch.distributed as dist
        for _ in range(2):
            dist.init_process_group("gloo")
            print(dist.distributed_c10d._get_default_store().add("inits", 1), end="")
            dist.destroy_process_group()
    """
    assert launch(text) == ["12"]


def test_fails_at_the_stale_keys_of_a_second_init(launch):
    text = """
        import datetime, torch.distributed as dist
        for _ in range(1 + int(os.environ["RANK"])):
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1 if _ else 60))
            dist.barrier()
            dist.destroy_process_group()
    """
    launch(text, 2)


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("name", KEPT_BY_PYTHON)
def test_passes_with_what_python_keeps(launch, tmp_path, name, status):
    with pytest.raises(RankCrash) if status else contextlib.nullcontext():
        launch(f"{KEPT_BY_PYTHON[name]}\nsys.exit({status})")
    with (gzip.open if name == "gzip" else open)(tmp_path / "out", "rt") as file:
        assert file.read().strip() == "kept"


def write_in_a_daemon(_, path):
    def write():
        with open(path, "w") as file:
            file.write("lost")
            written.set()
            time.sleep(600)

    written = threading.Event()
    threading.Thread(target=write, daemon=True).start()
    written.wait()


def compute_in_a_daemon(_):
    """Python ends such a thread as it comes back from torch, and C++ aborts at that."""

    def compute(square):
        while True:
            square @ square
            has_begun.set()

    has_begun = threading.Event()
    threading.Thread(target=compute, args=(torch.ones(200, 200),), daemon=True).start()
    has_begun.wait()


def abort_in_a_destructor(_):
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.abort, None, None)


@pytest.fixture(params=["script", "spawn"])
def start(request, launch, tmp_path):
    def as_a_script(function, *args):
        launch(f"{IMPORT_THIS}; module.{function.__name__}(0, *{args})")

    return as_a_script if request.param == "script" else lambda work, *args: mp.spawn(work, args)


def test_passes_without_what_python_loses(start, tmp_path):
    start(write_in_a_daemon, str(tmp_path / "log"))
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="the abort is glibc's")
def test_fails_for_an_abort_at_exit(start):
    # Newer Pythons let a daemon hang at their exit, so that nothing aborts.
    start(compute_in_a_daemon if sys.version_info < (3, 13) else abort_in_a_destructor)


def note_draws(_, queue):
    queue.put((hash("text"), torch.rand(1).item()))


def test_passes_with_other_seeds_for_each_adopted_process():
    queue = mp.get_context("spawn").SimpleQueue()
    for _ in range(2):
        mp.spawn(note_draws, (queue,), nprocs=2)
    hashes, draws = zip(*(queue.get() for _ in range(4)), strict=True)
    assert hashes[0] != hashes[1]
    assert len(set(draws)) == 4
