"""With torch's own processes, each of these hangs or passes."""

import contextlib
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from test_spawning import cross, elastic, join

from pytest_c10d import RankHang


def test_deadlock(tmp_path):
    mp.spawn(cross, (tmp_path,), nprocs=2)


def test_swallowed(tmp_path):
    with contextlib.suppress(Exception):
        mp.spawn(cross, (tmp_path,), nprocs=2)


def test_waits_on_a_queue(tmp_path):
    mp.spawn(cross, (tmp_path,), nprocs=2, join=False)
    mp.get_context("spawn").SimpleQueue().get()


def disagree(rank, folder, aspect):
    join(rank, folder)
    print("said by", rank)
    op = dist.ReduceOp.MAX if rank and aspect == "op" else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(400 if rank and aspect == "size" else 4), op)
    dist.barrier()


def test_mismatch(tmp_path):
    mp.spawn(disagree, (tmp_path, "op"), nprocs=2)


def test_abort(tmp_path):
    mp.spawn(disagree, (tmp_path, "size"), nprocs=2)


def issue_and_abort(rank, folder):
    join(rank, folder)
    if rank:
        # Until rank 0 is gone. Any earlier, the mismatch could be found before it dies.
        while not (folder / "gone").exists():
            time.sleep(0.01)
    dist.all_reduce(torch.ones(400 if rank else 4), async_op=True)
    os.abort()


def test_abort_before_the_finding(tmp_path):
    context = mp.spawn(issue_and_abort, (tmp_path,), nprocs=2, join=False)
    context.processes[0].join()
    (tmp_path / "gone").touch()
    context.processes[1].join()
    context.join()


def test_abort_that_is_expected(tmp_path):
    with pytest.raises(mp.ProcessExitedException):
        test_abort_before_the_finding(tmp_path)


def sleep(rank, note):
    Path(f"{note}.tmp").write_text(str(os.getpid()))
    Path(f"{note}.tmp").rename(note)
    time.sleep(600)


def test_deadline():
    mp.spawn(sleep, ("slept",))


def test_never_joined():
    mp.spawn(sleep, ("left",), join=False)
    while not Path("left").exists():
        time.sleep(0.01)


def returns_early():
    dist.init_process_group("gloo")
    if dist.get_rank():
        dist.barrier()


def test_elastic_deadlock(tmp_path):
    elastic(tmp_path, returns_early)()


def swap(rank, folder):
    join(rank, folder)
    for work in [call(torch.ones(1), 1 - rank) for call in (dist.irecv, dist.isend)]:
        work.wait()
    dist.barrier()


def test_crosswise(tmp_path):
    mp.spawn(swap, (tmp_path,), nprocs=2)


@pytest.mark.xfail(reason="known to deadlock", raises=RankHang)
def test_expected_finding(tmp_path):
    mp.spawn(cross, (tmp_path,), nprocs=2)
