"""The same tests under torchrun, on loopback. scripts/two_hosts.sh crosses a real network."""

import re
import shlex
import socket
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest

from pytest_c10d.launch.torchrun_env import Cluster
from pytest_c10d.protocol.hosts import Position

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tried on Linux only")

FAULTS = """
    import os, signal, pytest, torch, torch.distributed as dist

    pytestmark = pytest.mark.ranks(3)

    def test_crash(world):
        if world.rank == 2:
            print("last words")
            os.kill(os.getpid(), signal.SIGSEGV)
        dist.barrier()

    def test_deadlock(world):
        if world.rank != 1:
            dist.all_reduce(torch.ones(1))

    @pytest.mark.ranks(4)
    def test_too_large(): pass

    def test_plain_and_after(world):
        dist.barrier()
"""


EVERY_PROCESS = """
    import os, pathlib, torch, torch.distributed as dist
    from pytest_c10d import MultiProcessTestCase

    def test_sum():
        dist.init_process_group("gloo")
        tensor = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(tensor)
        pathlib.Path(f"sum-{dist.get_rank()}-{tensor.item()}").touch()
        dist.barrier()
        dist.destroy_process_group()

    def test_on_rank_0_only():
        assert os.environ["RANK"] == "0"

    class TestRanked(MultiProcessTestCase):
        def test_ranked(self): pass
"""


def torchrun(port, *more):
    address = ("--master-addr=127.0.0.1", f"--master-port={port}")
    return ("-m", "torch.distributed.run", *address, *more)


@pytest.fixture
def port():
    """Bound but not listening, so that nobody else is given it, while torchrun can still bind."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_tests_run_unchanged_and_only_rank_0_reports(project, port):
    project.add("features").write("test_faults.py", FAULTS)
    runner = torchrun(port, "--nproc-per-node=3")
    run = project.run("--junitxml=junit.xml", runner=runner, env={"EXPECT_TORCHRUN": "1"})

    unusual = {name: outcome for name, outcome in run.outcomes().items() if outcome != "passed"}
    assert unusual == {
        "test_crash[gloo-3]": "failed",
        "test_deadlock[gloo-3]": "failed",
        "test_too_large[gloo-4]": "failed",
    }, run.output
    assert run["test_crash"].text.startswith("rank 2 was killed by SIGSEGV")
    assert "[rank 2] last words" in run["test_crash"].sections
    assert run["test_deadlock"].text.startswith("deadlock: rank 0 waits in all_reduce for rank 1")
    assert "needs 4 ranks, and torchrun launched 3" in run["test_too_large"].text
    assert run.output.count("test session starts") == 1
    assert len(list(ElementTree.parse(project.folder / "junit.xml").iter("testcase"))) == 33
    assert run.status != 0


@pytest.mark.parametrize(
    "more", [[], pytest.param(["-n", "1"], marks=pytest.mark.exhaustive)], ids=["alone", "xdist"]
)
def test_with_no_ranked_test_every_process_runs_pytest(project, port, more):
    project.write("test_it.py", EVERY_PROCESS)
    runner = torchrun(port, "--nproc-per-node=2")
    run = project.run("-m", "not ranks", *more, runner=runner, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert run.status != 0
    assert run.output.count("test session starts") == 2
    assert "FAILED test_it.py::test_on_rank_0_only" in run.output
    assert "c10d:" not in run.output
    assert sorted(path.name for path in project.folder.glob("sum-*")) == ["sum-0-3", "sum-1-3"]


@pytest.mark.parametrize("follow", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_mixed_selection_is_refused_with_two_commands_that_run_it_all(project, port, follow):
    project.write("test_it.py", EVERY_PROCESS + "\n    def test_asks(run_ranks): pass")
    runner = torchrun(port, "--nproc-per-node=2")
    refused = project.run("-k", "not sum", runner=runner)
    assert (refused.status, refused.results) == (1, {})
    commands = re.findall(r"^  torchrun ... -m pytest (.*)", refused.output, re.MULTILINE)
    if follow:
        ranked = project.run(*shlex.split(commands[0]), runner=runner)
        assert ranked.outcomes() == {"test_ranked": "passed", "test_asks": "passed"}, ranked.output
    # The test above runs this one.
    assert shlex.split(commands[1])[-4:] == ["-k", "not sum", "-m", "not ranks"]


@pytest.mark.exhaustive
def test_a_lost_host_ends_the_run_with_the_results_so_far(new_project, port):
    hosts = [new_project(), new_project()]
    for host in hosts:
        host.write(
            "test_it.py",
            """
            import pathlib, time, pytest

            pytestmark = pytest.mark.ranks(2)

            def test_before(world):
                assert world.hosts == 2

            def test_during():
                pathlib.Path("begun").touch()
                time.sleep(600)

            def test_after(): pass
            """,
        )
    secret = {"PYTEST_C10D_SECRET": "the same on both hosts"}
    leader, follower = (
        host.start(
            runner=torchrun(port, "--nnodes=2", f"--node-rank={number}"), env=secret, cold=number
        )
        for number, host in enumerate(hosts)
    )
    while not (hosts[1].folder / "begun").exists() and leader.poll() is None:
        time.sleep(0.05)
    agent = psutil.Process(follower.pid)
    for process in [agent, *agent.children()]:
        process.kill()
    hosts[1].finish(follower)
    run = hosts[0].finish(leader)

    assert run.outcomes() == {"test_before[gloo-2]": "passed", "test_during[gloo-2]": "failed"}
    assert run["test_during"].text.startswith("rank 1 was lost: the connection to ")
    assert "(torchrun rank 1); these are the results so far" in run.output
    assert "1 failed, 1 passed" in run.output


def test_xdist_is_refused(project, port):
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(2)\ndef test_it(): pass")
    run = project.run("-n", "1", runner=torchrun(port, "--nproc-per-node=2"))
    assert run.output.count("-n cannot be used under torchrun") == 1
    assert not run.results
    assert run.status != 0


def test_a_small_world_is_spread_over_the_hosts():
    cluster = Cluster(tuple(Position(rank, rank % 2, rank // 2, 2) for rank in range(4)))
    chosen = {
        size: [position.rank for position in cluster.positions_for(size)] for size in (1, 2, 3, 4)
    }
    assert chosen == {1: [0], 2: [0, 2], 3: [0, 1, 2], 4: [0, 1, 2, 3]}
