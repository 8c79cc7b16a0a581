"""Ranks that adoption leaves alone: each way to start them, with each kind of program."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def healthy(rank):
    tensor = torch.ones(2)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2, 2]


def mismatch(rank):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def fatal_mismatch(rank):
    dist.all_reduce(torch.ones(2 + 1000 * rank))


def rule(rank):
    tensor = torch.ones(2)
    work = dist.all_reduce(tensor, async_op=True)
    tensor.add_(1)
    work.wait()


def deadlock(rank):
    dist.recv(torch.empty(2), 1 - rank)


def extra_call(rank):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(2))


def raises(rank):
    assert rank == 0, "only rank 1 has this trouble"
    dist.barrier()


def drift(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model.module(torch.full((2,), float(rank))).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def join(rank, url):
    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    dist.init_process_group("gloo", url, timedelta(minutes=10), 2, rank)


def main(rank, url, program):
    join(rank, url)
    globals()[program](rank)
    dist.destroy_process_group()


def by_process(method, arguments):
    processes = [
        multiprocessing.get_context(method).Process(target=main, args=a) for a in arguments
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]


def by_pool(method, arguments):
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.starmap(main, arguments)


def by_executor(method, arguments):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as executor:
        list(executor.map(main, *zip(*arguments, strict=True)))


def by_torch(method, arguments):
    torch.multiprocessing.start_processes(main, arguments[0][1:], 2, start_method=method)


def by_torchrun(_, arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": os.getcwd(), "RES_OPTIONS": "attempts:0"}
    subprocess.run([*launcher, __file__, *arguments[0][1:]], env=env, check=True, timeout=300)


WAYS = [
    *("process_fork", "torch_fork", "pool_fork", "executor_fork"),
    *("process_spawn", "process_forkserver", "pool_spawn", "executor_spawn", "torchrun_"),
]


@pytest.fixture
def url(tmp_path):
    return (tmp_path / "store").as_uri()


@pytest.mark.parametrize("program", ["healthy", "mismatch", "rule", "deadlock"])
@pytest.mark.parametrize("way", WAYS)
def test_way(way, program, url):
    kind, _, method = way.partition("_")
    globals()[f"by_{kind}"](method, [(rank, url, program) for rank in range(2)])


@pytest.mark.parametrize("program", ["extra_call", "drift"])
def test_more(program, url):
    by_process("fork", [(rank, url, program) for rank in range(2)])


def test_a_pools_worker_aborts(url):
    by_pool("fork", [(rank, url, "fatal_mismatch") for rank in range(2)])


def test_a_hang_that_the_test_ends_itself(url):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=main, args=(rank, url, "deadlock")) for rank in range(2)]
    for process in processes:
        process.start()
    processes[0].join(1)
    assert all(process.is_alive() for process in processes)
    for process in processes:
        process.kill()


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    url = (tmp_path_factory.mktemp("pool") / "store").as_uri()
    pool = multiprocessing.get_context("fork").Pool(2)
    pool.starmap(join, [(rank, url) for rank in range(2)])
    yield pool
    pool.close()
    pool.join()


def task(program):
    globals()[program](dist.get_rank())


def meet(barrier, program):
    """So that each worker gets one of the two tasks."""
    barrier.wait()
    task(program)


@pytest.fixture(scope="module")
def barrier():
    with multiprocessing.get_context("fork").Manager() as manager:
        yield manager.Barrier(2)


@pytest.mark.parametrize(
    "program", ["healthy", "rule", "rule", "mismatch", "healthy", "raises", "healthy"]
)
def test_kept_pool(pool, barrier, program):
    pool.starmap(meet, [(barrier, program)] * 2)


@pytest.mark.parametrize("how", ["-I", "-S", "cleared"])
def test_unreachable(how):
    flags, env = ([], {}) if how == "cleared" else ([how], None)
    subprocess.run([sys.executable, *flags, "-c", "pass"], env=env, check=True)


def test_a_process_starts_as_it_would_have():
    code = "import sys; print(sys.greeting, [x for x in (*sys.path, *sys.modules) if 'c10d' in x])"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.startswith("hello") and "watching" not in output
    assert set(re.findall(r"'pytest_c10d\.(\w+)", output)) == {"early"}


def test_processes_that_are_left_running(url):
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(3)

    def linger(rank):
        join(rank, url)
        ready.wait()
        deadlock(rank)

    for rank in range(2):
        context.Process(target=linger, args=(rank,)).start()
    ready.wait()


if __name__ == "__main__":
    main(int(os.environ["RANK"]), *sys.argv[1:])
