"""`--c10d-adopt` on ranks that it cannot take over."""

import re
import sys

import psutil
import pytest

from pytest_c10d.adopt import reaching

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="the scenario forks")
FORKED = ["process_fork", "torch_fork", "pool_fork", "executor_fork"]
SLOW = ["process_spawn", "process_forkserver", "pool_spawn", "executor_spawn", "torchrun_"]
TOLD = {
    "mismatch": "mismatch in the reduce op",
    "rule": "[in-flight]",
    "deadlock": "deadlock: ",
}


def run_watched(project, selection):
    project.add("watched").write("own/sitecustomize.py", "import sys; sys.greeting = 'hello'")
    path = f"{project.temp}:{project.folder / 'own'}:{project.environment()['PYTHONPATH']}"
    env = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = project.run("--c10d-adopt", "--c10d-rules=nccl,replicas", "-k", selection, env=env)
    pids = set(map(int, project.read("pids").split()))
    assert [pid for pid in pids if is_running(pid)] == [], run.output
    assert not list(project.temp.glob("c10d-watch-*"))
    return run


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def check_way(run, way):
    assert run[f"test_way[{way}-healthy]"].outcome == "passed", run.output
    for program, told in TOLD.items():
        result = run[f"test_way[{way}-{program}]"]
        assert (result.outcome, result.when) == ("failed", "call"), run.output
        assert told in result.text.splitlines()[0]
        assert len(re.findall(r"^[01] .* test_watched.py:\d+", result.text, re.MULTILINE)) >= 2


@pytest.fixture(scope="module")
def run(new_project):
    return run_watched(new_project(), "not (spawn or forkserver or torchrun)")


@needs_fork
@pytest.mark.parametrize("way", FORKED)
def test_forked_ranks_are_checked(run, way):
    check_way(run, way)


@needs_fork
@pytest.mark.exhaustive
@pytest.mark.parametrize("way", SLOW)
def test_new_interpreters_are_checked(project, way):
    run = run_watched(project, f"test_way and {way}")
    check_way(run, way)
    assert "c10d: watched 4, and left 0 unchecked" in run.output


@needs_fork
def test_an_unmatched_call_and_a_drift_are_named(run):
    assert run["test_more[extra_call]"].text.startswith("unmatched call: rank 0 issued all_reduce")
    assert run["test_more[drift]"].text.startswith("replicas have drifted")


@needs_fork
def test_a_mismatch_that_kills_a_pools_worker_ends_the_test(run):
    assert run["test_a_pools_worker_aborts"].text.startswith("mismatch in the size")


@needs_fork
def test_a_test_may_end_a_hang_itself(run):
    assert run["test_a_hang_that_the_test_ends_itself"].outcome == "passed"


@needs_fork
def test_a_kept_pools_findings_go_to_the_tests_that_caused_them(run):
    results = [result for name, result in run.results.items() if "kept_pool" in name]
    assert [result.outcome[0] for result in results] == list("pfffpff"), run.output
    assert [TOLD["rule"] in result.text for result in results[:4]] == [False, True, True, False]
    stuck, later = results[-2:]
    assert stuck.text.startswith("deadlock: ") and "only rank 1 has this trouble" in stuck.text
    assert re.search(
        r"an earlier test, \S*test_kept_pool\[raises\], were ended: deadlock", later.text
    )


@needs_fork
def test_the_summary_says_what_could_not_be_reached(run):
    assert "c10d: watched 27, and left 5 unchecked" in run.output
    for how in ("-I", "-S"):
        assert f"test_unreachable[{how}]: it started Python with {how}" in run.output
    assert "test_unreachable[cleared]: it started Python with a cleared environment" in run.output


@needs_fork
def test_the_users_own_sitecustomize_runs_and_only_our_import_hooks_are_loaded(run):
    assert run["test_a_process_starts_as_it_would_have"].outcome == "passed", run.output


def test_without_the_flag_nothing_changes(project):
    project.write(
        "test_it.py",
        """
        import os, subprocess, sys

        def test_it():
            assert "PYTEST_C10D_WATCH" not in os.environ
            assert "watching" not in os.environ["PYTHONPATH"]
            assert not hasattr(subprocess.Popen.__init__, "__wrapped__")
            assert "pytest_c10d.tracing.watched" not in sys.modules
        """,
    )
    project.run().assert_all_passed(1)


@pytest.mark.parametrize(
    ("command", "has_variable", "told"),
    [
        ("python3.12 -uI x.py", True, "-I"),
        ("env A=1 /bin/python -X dev -S x.py", True, "-S"),
        ("python -E -m x", True, "-E"),
        ("torchrun x.py", False, "cleared"),
        ("python x.py -I", True, None),
        ("python -m x -S", True, None),
        ("grep -I x", False, None),
    ],
)
def test_what_keeps_a_command_from_being_reached(command, has_variable, told):
    why = reaching.obstacle(command.split(), has_variable=has_variable)
    assert why is None if told is None else told in why
