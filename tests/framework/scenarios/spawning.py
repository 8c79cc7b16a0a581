"""Written for torch.multiprocessing, with no thought of this runner. All pass with torch's own."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.multiprocessing import spawn as imported_early

MODE = os.environ.get("MODE")
STATE = []


def join(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def share(rank, folder, queue, shared, tensor, lock):
    join(rank, folder)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    with lock:
        tensor += total
    shared[rank] = os.getpid()
    queue.put(rank)
    print("said by", rank)
    dist.destroy_process_group()


def test_arguments(tmp_path):
    context, tensor = mp.get_context("spawn"), torch.zeros(1).share_memory_()
    queue = context.Queue()
    with context.Manager() as manager:
        shared = manager.dict()
        given = (tmp_path, queue, shared, tensor, context.Lock())
        processes = imported_early(share, given, nprocs=2, join=False)
        assert {queue.get(), queue.get()} == {0, 1}
        while not processes.join():
            pass
        assert processes.pids() == [shared[0], shared[1]]
    assert tensor.item() == 6
    assert [process.exitcode for process in processes.processes] == [0, 0]


def look_around(rank, queue):
    import late

    warnings.warn("no filter of pytest's reaches here", FutureWarning, stacklevel=1)
    me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    place = os.getcwd(), tempfile.gettempdir(), sys.path
    queue.put((dict(os.environ), place, late.WORD, MODE, STATE, me.daemon, parent.pid))
    assert parent.is_alive() and multiprocessing.get_start_method() == "spawn"


@pytest.mark.filterwarnings("error::FutureWarning")
def test_surroundings(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("WORD = 'found'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODE", "set by the test")
    # readline sets these behind os.environ's back, and torch's own processes inherit them.
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("LINES", "24")
    STATE.append("only in pytest's process")
    queue = mp.get_context("spawn").SimpleQueue()
    mp.spawn(look_around, (queue,), daemon=True)
    environment, *rest = queue.get()
    assert environment == dict(os.environ)
    place = os.getcwd(), tempfile.gettempdir(), sys.path
    assert rest == [place, "found", "set by the test", [], True, os.getpid()]


def end(rank, how):
    if rank == 0:
        time.sleep(600)
    assert how != "raise", "no good"
    sys.exit(7) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)


def test_raised():
    with pytest.raises(mp.ProcessRaisedException, match=r"AssertionError: no good\n$") as caught:
        mp.spawn(end, ("raise",), nprocs=2)
    assert caught.value.error_index == 1


@pytest.mark.parametrize(("how", "code", "name"), [("exit", 7, None), ("kill", -9, "SIGKILL")])
def test_exited(how, code, name):
    with pytest.raises(mp.ProcessExitedException) as caught:
        mp.start_processes(end, (how,), nprocs=2)
    assert (caught.value.exit_code, caught.value.signal_name) == (code, name)


def test_closure_is_refused():
    with pytest.raises(Exception, match="local"):
        mp.spawn(lambda rank: None)


def test_fork_of_a_closure(tmp_path):
    mp.start_processes(lambda rank: (tmp_path / "ran").touch(), start_method="fork")
    assert (tmp_path / "ran").exists()


def cross(rank, folder):
    join(rank, folder)
    (folder / str(rank)).touch()
    dist.recv(torch.ones(1), 1 - rank)


def test_hang_on_purpose(tmp_path):
    processes = mp.spawn(cross, (tmp_path,), nprocs=2, join=False)
    while not ((tmp_path / "0").exists() and (tmp_path / "1").exists()):
        assert not processes.join(0.05)
    assert not processes.join(2)
    for process in processes.processes:
        process.terminate()
    with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
        processes.join()


def speak(rank):
    print("heard")


def test_capfd(capfd):
    mp.spawn(speak)
    assert capfd.readouterr().out == "heard\n"


def elastic_worker(fail):
    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    dist.destroy_process_group()
    if fail and os.environ["RANK"] == "1":
        raise KeyError("lost")
    return total.item()


def elastic(folder, function):
    config = LaunchConfig(
        *(1, 1, 2),
        run_id="run",
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "meeting"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    return elastic_launch(config, function)


def test_elastic(tmp_path):
    assert elastic(tmp_path, elastic_worker)(False) == {0: 3, 1: 3}


def test_elastic_failure(tmp_path):
    with pytest.raises(ChildFailedError, match="KeyError: 'lost'"):
        elastic(tmp_path, elastic_worker)(True)


def test_plain():
    pass
