"""The hangs and mismatches of real training loops, end to end."""

import re
import sys

import pytest

from pytest_c10d.backends import machine

STEPS = "every rank must take the same number of steps, or use join()"
FORWARD = "a DDP forward broadcasts the module's buffers"
ADVICE = (STEPS, FORWARD, "full_tensor() gathers", "take part in a state dict")
REDUCTION = "met DDP's gradient reduction, all_reduce(float32[20], SUM), on rank 0"
TOO_SMALL = ["mismatch in the size of a transfer", "sends float32[8]", "into float32[4]"]
HEADLINES = {
    "step_then_small_sum": [f"rank 1's all_reduce(float32[], SUM) {REDUCTION}", STEPS],
    "step_then_large_sum": [f"rank 1's all_reduce(float32[1000], SUM) {REDUCTION}", STEPS],
    "steps_with_buffers": ["rank 1's barrier() met DDP's buffer broadcast", STEPS],
    "loader_and_bars": ["deadlock: rank 0 waits in all_reduce (DDP's gradient reduction)", STEPS],
    "idle_workers": ["deadlock: ", "rank 1 called barrier, but rank 0 called all_reduce"],
    "validation": [FORWARD],
    "sample_in_training_mode": ["deadlock: rank 0 waits in broadcast", FORWARD],
    "wrapped_alone": ["(DDP's constructor)", "every rank must wrap the same model"],
    "full_tensor": ["met DTensor's full_tensor", "full_tensor() gathers"],
    "redistribute": ["rank 1's all_reduce(float32[1], SUM) met a DTensor redistribution"],
    "state_dict": ["deadlock: rank 0 waits", "take part in a state dict"],
    "functional": ["(float32[2], SUM) met a functional collective, all_reduce(float32[8], SUM)"],
    "accelerate": ["deadlock: rank 0 waits in all_gather"],
    "other_dtype": ["mismatch in the dtype of a transfer", "bfloat16[4]", "float32[2, 2]"],
    "small_buffer": TOO_SMALL,
    "small_buffer_in_a_batch": TOO_SMALL,
    "large_buffer_as_an_error": ["RuntimeWarning: the receive buffer is larger"],
    "members": ["members of new_group", "passed [0, 3]", "passed [1, 2]"],
    "smaller_world": ["deadlock: rank 0 waits in barrier on group [0, 1] for rank 1"],
    "two_worlds": ["mismatch in the root of broadcast", "rank 3 passed 3, but rank 1 passed 1"],
    "large_world": ["deadlock: rank 0 waits in barrier for rank 9"],
}


pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def run(new_project):
    # A loader's worker cannot be forked there.
    chosen = ["-k", "not loader and not large_world"] if sys.platform == "win32" else []
    return new_project().add("loops").run(*chosen)


def result(run, name, kind="bug"):
    found = [it for test, it in run.results.items() if re.match(rf"test_{name}\[.*{kind}", test)]
    if not found and sys.platform == "win32":
        pytest.skip("left out on Windows")
    [only] = found
    return only


@pytest.mark.parametrize("name", HEADLINES)
def test_the_first_line_names_the_bug_with_no_other_advice(run, name):
    headline = result(run, name).text.partition("\n")[0]
    assert [part for part in HEADLINES[name] if part not in headline] == [], headline
    assert [it for it in ADVICE if it in headline and it not in HEADLINES[name]] == []


def test_every_twin_passes(run):
    twins = {test: it.text for test, it in run.results.items() if "twin" in test}
    assert twins == dict.fromkeys(twins, "")
    assert 2 * len(twins) == len(run.results)


@pytest.mark.skipif(machine.release() < (2, 13), reason="its pipelining refuses uneven batches")
def test_a_larger_buffer_is_a_warning(run):
    assert result(run, "pipeline").outcome == "passed"
    [warning] = re.findall(r"test_loops.py:\d+: RuntimeWarning: (.*)", run.output)
    assert re.search(r"sends float32\[2, 4\] .* into float32\[3, 4\] .* last 4 of its 12", warning)


@pytest.mark.parametrize(
    ("name", "function"),
    [("accelerate", r"accelerate's gather"), ("full_tensor", r"torch's (DTensor\.)?full_tensor")],
)
def test_the_users_line_comes_before_the_librarys_function(run, name, function):
    assert re.search(rf"\n0 .* test_loops.py:\d+, in {function} ", result(run, name).text)


def test_ranks_in_the_same_state_share_a_row(run):
    assert re.search(
        r"\nranks 0-8 +barrier\(\) .*\n9 +\(finished\)", result(run, "large_world").text
    )


def test_a_deadline_says_what_kept_a_deadlock_from_being_proven(run):
    text = result(run, "thread_of_the_tests").text
    assert text.startswith("timed out")
    assert re.search(r"rank 0, rank 1: its thread 'prefetch' at test_loops.py:\d+", text)
    assert re.search(r"rank 1: it was still running, at test_loops.py:\d+", text)
