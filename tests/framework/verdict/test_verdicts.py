"""Each row of the verdict table in docs/writing-tests.md, on real processes."""

import re
import sys

import pytest

WINDOWS = sys.platform == "win32"


@pytest.fixture(scope="module")
def run(new_project, start):
    return new_project().add("verdicts").run(start)


def failure(run, name, when="call"):
    result = run[name]
    assert (result.outcome, result.when) == ("failed", when), result.text
    return result.text


def test_a_pass_from_every_rank_passes(run):
    assert run["test_all_pass[gloo-2]"].outcome == "passed"
    assert run["test_passes_after_all_that"].outcome == "passed"
    assert run.status == 1


def test_an_assert_shows_its_rank_and_values(run):
    text = failure(run, "test_one_asserts")
    assert text.startswith("rank 1 failed in the test")
    assert "assert 41 == 42" in text
    assert ">       assert answer == 42" in text


def test_a_peer_is_only_a_consequence(run):
    causes, consequences = failure(run, "test_one_asserts").split("As a consequence:")
    assert "rank 0" not in causes
    assert "rank 0: " in consequences


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("test_one_calls_fail", "Failed: not today"),
        (
            "test_one_segfaults",
            "rank 1 crashed with 0xC0000005" if WINDOWS else "killed by SIGSEGV",
        ),
        ("test_one_is_killed", "rank 1 exited" if WINDOWS else "rank 1 was killed by SIGKILL"),
        ("test_one_exits_with_zero", "rank 1 exited with code 0"),
        ("test_one_calls_sys_exit", "SystemExit: 0"),
        ("test_unittest_fails_on_one", "AssertionError: 1 != 0"),
    ],
)
def test_any_end_of_one_rank_fails(run, name, wanted):
    text = failure(run, name)
    assert text.startswith("rank 1 ")
    assert wanted in text


def test_a_crash_keeps_its_stack_and_output(run):
    assert "in test_one_segfaults\n    segfault()" in failure(run, "test_one_segfaults")
    assert "[rank 1] last words" in run["test_one_segfaults"].sections
    assert re.search(r"\[rank 1\] WARNING .* last record", run["test_one_segfaults"].sections)


def test_a_busy_peer_is_stopped_long_before_the_deadline(run):
    assert "rank 0: was still busy, and was stopped" in failure(run, "test_peer_sleeps")
    output = run["test_peer_sleeps"].sections
    failed = float(re.findall(r"failed at ([\d.]+)", output)[0])
    last_alive = float(re.findall(r"alive at ([\d.]+)", output)[-1])
    # 2 s by design; the rest is room for a loaded machine.
    assert last_alive - failed < 10


def test_failures_alike_are_shown_once(run):
    text = failure(run, "test_several_fail_alike")
    assert text.startswith("rank 0, rank 2 failed")
    assert text.count('raise KeyError("the same")') == 1


def test_a_skip_on_every_rank_skips(run):
    assert run["test_all_skip"].outcome == "skipped"
    assert "nothing to see" in run["test_all_skip"].text


def test_a_skip_on_some_ranks_fails(run):
    assert failure(run, "test_one_skips").startswith("only rank 1 skipped: only me")


def test_xfail_is_judged_after_the_merge(run):
    assert run["test_xfail_on_one_rank"].outcome == "xfailed"
    assert run["test_xfail_on_one_rank"].reason == "as foretold"
    assert "KeyError" in failure(run, "test_xfail_with_another_error")
    assert "[XPASS(strict)] stale" in failure(run, "test_xfail_strict_passes")


def test_xfail_covers_a_crash_or_hang_only_by_opting_in(run):
    assert "raises=pytest_c10d.RankHang or RankCrash" in failure(run, "test_xfail_crashes")
    assert "timed out" in failure(run, "test_deadline_in_call")
    assert run["test_xfail_expects_a_crash"].outcome == "xfailed"
    assert run["test_xfail_expects_a_hang"].outcome == "xfailed"


def test_the_deadline_shows_every_stack(run):
    text = failure(run, "test_deadline_in_call")
    assert "the deadline of 2 s passed" in text
    first, second = text.split("Stack of rank 0:")[1].split("Stack of rank 1:")
    assert "dist.barrier()" in first
    assert "ctypes.PyDLL(" in second


@pytest.mark.parametrize("when", ["setup", "teardown"])
def test_the_deadline_holds_in_every_phase(run, when):
    text = failure(run, f"test_deadline_in_{when}", when)
    assert f"rank 1 still busy in {when}" in text
    assert f"in slow_{when}" in text


def test_a_failed_teardown_is_an_error(run):
    assert failure(run, "test_teardown_fails", "teardown").startswith("rank 1 failed in teardown")


def test_after_a_failed_setup_no_rank_runs_the_body_and_all_clean_up(run):
    assert failure(run, "test_setup_fails", "setup").startswith("rank 1 failed in setup")
    output = run["test_setup_fails"].sections
    assert "the body ran" not in output
    assert "rank 0 cleaned up" in output
    assert "rank 1 cleaned up" in output


def test_durations_are_wall_clock(run):
    assert run["test_deadline_in_call"].seconds["call"] >= 1


def test_a_failure_ends_with_the_command_that_repeats_it(run, start):
    last = failure(run, "test_one_asserts").splitlines()[-1].replace("'", "")
    options = f"-p recorder -p no:randomly {start} --c10d-seed=0"
    assert last == f"Reproduce with: pytest test_verdicts.py::test_one_asserts[gloo-2] {options}"
