"""Ordinary tests that use run_ranks. Names say what must come of each."""

import os
import re
import sys
import textwrap
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

import pytest_c10d


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return tmp_path / name

    return write


def summed(world, start):
    tensor = torch.tensor([start + world.rank], requires_grad=True) * 1
    dist.all_reduce(tensor.data)
    return {"sum": tensor, "model": torch.nn.Linear(1, 1), "pid": os.getpid()}


def asserts(world):
    answer = 42 - world.rank
    assert answer == 42
    dist.barrier()


def test_passes_with_several_worlds(run_ranks, tmp_path, monkeypatch):
    first = run_ranks(2, summed, 1.0)
    assert [one["sum"].tolist() for one in first] == [[3.0], [3.0]]
    assert isinstance(first[0]["model"].weight, torch.nn.Parameter)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")
    factor = 10
    second = run_ranks(
        1, lambda world: (factor, os.getpid(), os.getcwd(), os.environ["SET_BY_THE_TEST"])
    )
    assert second == [(10, second[0][1], str(tmp_path), "yes")]
    assert second[0][1] not in (os.getpid(), *(one["pid"] for one in first))


def test_passes_by_catching(run_ranks):
    with pytest.raises(pytest_c10d.RankCrash, match="rank 0 exited with code 3"):
        run_ranks(1, lambda world: os._exit(3))
    assert run_ranks(2, lambda world: world.rank or world.die(), init=False) == [None, 1]


def test_fails_with_an_assert(run_ranks):
    run_ranks(2, asserts)


def test_fails_with_a_deadlock(run_ranks):
    run_ranks(2, lambda world: world.rank or dist.barrier())


def test_fails_to_return(run_ranks):
    run_ranks(1, lambda world: [threading.Lock()])


def test_fails_to_send(run_ranks):
    run_ranks(1, summed, threading.Lock())


@pytest.mark.filterwarnings("error")
def test_fails_for_a_warning(run_ranks):
    run_ranks(1, lambda world: warnings.warn("take care", stacklevel=1))


@pytest.mark.xfail(raises=ZeroDivisionError, strict=True)
def test_xfails_in_its_second_call(run_ranks):
    run_ranks(1, lambda world: 1)
    run_ranks(1, lambda world: 1 / 0)


@pytest.mark.xfail
def test_fails_for_a_crash_despite_its_mark(run_ranks):
    run_ranks(1, lambda world: os._exit(0))


def test_skips_for_its_backend(run_ranks):
    run_ranks(64, asserts, backend="nccl")


@pytest.mark.filterwarnings("error")
def test_passes_with_a_script(run_ranks, script, tmp_path):
    script('import os\nRANK = os.environ["RANK"]', "neighbour.py")
    path = script(
        """
        import atexit, logging, os, sys, warnings
        import torch.distributed as dist
        from neighbour import RANK

        assert __name__ == "__main__" and not dist.is_initialized()
        dist.init_process_group("gloo")
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        logging.info("logged")
        warnings.warn("only shown")
        atexit.register(print, "bye")
        left_open = open(f"{sys.argv[2]}/{RANK}.txt", "w")
        left_open.write("kept")
        print("é", RANK, sys.argv[1], "x" * 50_000)
        dist.barrier()
        sys.exit(0) if RANK == "0" else None
        """
    )
    ranks = run_ranks.script(2, path, 7, tmp_path)
    # The gloo of torch 2.10 prints a line as it connects.
    printed = [re.sub(r"^\[Gloo\].*\n", "", one.stdout) for one in ranks]
    assert printed == [f"é {n} 7 {'x' * 50_000}\nbye\n" for n in range(2)]
    assert "logged\n" in ranks[1].stderr
    assert "UserWarning: only shown" in ranks[1].stderr
    assert (tmp_path / "1.txt").read_text() == "kept"
    assert "neighbour" not in sys.modules


def test_passes_with_a_hard_exit(run_ranks, script):
    [only] = run_ranks.script(1, script("import os; print('done'); os._exit(0)"))
    assert only.stdout == "done\n"


def test_fails_with_a_status(run_ranks, script):
    run_ranks.script(2, script("import os, sys; sys.exit(3 * int(os.environ['RANK']))"))


def test_fails_with_a_scripts_deadlock(run_ranks, script):
    text = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank():
            dist.barrier()
        """
    run_ranks.script(2, script(text))


@pytest.mark.xfail
def test_fails_for_a_missing_script(run_ranks):
    run_ranks.script(2, "missing.py")


def test_fails_for_a_keyword(run_ranks):
    run_ranks(2, asserts, node=2)


@pytest.mark.ranks(2)
def test_fails_for_being_ranked(run_ranks):
    pass
