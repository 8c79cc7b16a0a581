"""--c10d-adopt, on tests that use torch.multiprocessing and elastic_launch."""

import sys

import psutil
import pytest

from pytest_c10d.common.loopback import NO_DNS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="adoption is tried on Linux only")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", **NO_DNS}


@pytest.fixture(scope="module")
def folder(new_project):
    return new_project().add("spawning", "spawned_bugs")


@pytest.fixture(scope="module")
def run(folder):
    return folder.run("--c10d-adopt", "test_spawning.py", env=LOOPBACK)


@pytest.fixture(scope="module")
def bugs(folder):
    options = ("--c10d-adopt", "--c10d-timeout=8", "--c10d-rules=nccl")
    return folder.run(*options, "test_spawned_bugs.py", env=LOOPBACK)


def test_the_caller_sees_what_torch_would_give_it(run):
    run.assert_all_passed(12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--c10d-adopt", "--c10d-start=spawn"]], ids=repr)
def test_the_same_with_torchs_processes_and_with_spawned_ranks(folder, options):
    folder.run(*options, "test_spawning.py", env=LOOPBACK).assert_all_passed(12)


def test_output_is_labelled(run):
    assert "[rank 1] said by 1" in run["test_arguments"].sections


def test_the_summary_counts_the_adopted_and_says_why_not(run):
    assert "c10d: adopted 9 of 12 tests" in run.output
    assert "test_fork_of_a_closure: its processes are forked" in run.output
    assert "test_capfd: it reads its processes' output with capfd" in run.output
    assert "test_plain: it made no process group" in run.output


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test_deadlock", "deadlock: a circle of waits: rank 0 in recv -> rank 1 in recv"),
        ("test_swallowed", "deadlock: a circle of waits"),
        ("test_waits_on_a_queue", "deadlock: a circle of waits"),
        ("test_mismatch", "mismatch in the reduce op of all_reduce"),
        ("test_deadline", "timed out: the deadline of 8 s"),
        ("test_elastic_deadlock", "deadlock: rank 1 waits in barrier for rank 0, which finished"),
        ("test_crosswise", "on NCCL this is always wrong"),
    ],
)
def test_a_bug_is_named(bugs, name, text):
    assert bugs[name].text.startswith(text), bugs[name].text


def test_torchs_exception_comes_with_the_diagnosis(bugs):
    aborted = bugs["test_abort_before_the_finding"]
    assert "torch.multiprocessing.spawn.ProcessExitedException" in aborted.text
    assert "mismatch in the size of all_reduce" in aborted.sections


def test_a_finding_does_not_fail_a_test_that_expects_torchs_exception(bugs):
    assert bugs["test_abort_that_is_expected"].outcome == "passed"


def test_a_mismatch_is_named_whether_it_is_found_first_or_gloo_aborts_first(bugs):
    raced = bugs["test_abort"]
    assert raced.outcome == "failed"
    assert "mismatch in the size of all_reduce" in raced.text + raced.sections


def test_no_process_is_left(bugs, folder):
    assert bugs["test_never_joined"].outcome == "passed"
    assert [name for name in ("slept", "left") if psutil.pid_exists(int(folder.read(name)))] == []


def test_a_finding_is_reported_once(bugs):
    assert {result.when for result in bugs.results.values()} == {"call"}, bugs.output
    assert bugs["test_expected_finding"].outcome == "xfailed"
