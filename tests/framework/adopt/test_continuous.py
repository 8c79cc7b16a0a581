"""--c10d-adopt, on classes written for torch's MultiProcContinuousTest."""

import sys

import pytest

from pytest_c10d.backends import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="adoption is tried on Linux only")


@pytest.fixture(scope="module")
def folder(new_project):
    return new_project().add("continuous")


@pytest.fixture(scope="module")
def run(folder):
    return folder.run("--c10d-adopt", "--c10d-rules=nccl", "-rs", env={"CUDA_VISIBLE_DEVICES": ""})


def test_outcomes(run):
    assert list(run.outcomes().values()) == [
        *("passed", "skipped", "passed", "failed", "passed", "xfailed", "failed", "passed")
    ], run.output
    # From 2.16 torch's decorator skips its test before any rank is asked for.
    adopted = 7 if machine.release() >= (2, 16) else 8
    assert f"c10d: adopted {adopted} of {adopted} tests" in run.output
    assert "[reduce-op]" in run["test_g_breaks_a_rule"].text


def test_one_ranks_assertion_is_shown(run):
    assert run["test_d_one_rank_fails"].text.strip().startswith("rank 1 failed in the test")
    assert "the second rank" in run["test_d_one_rank_fails"].text


def test_a_class_shares_processes_and_a_group_until_a_failure(run, folder):
    first, second, after_the_failure, other_class = folder.read("kept").splitlines()
    assert first == second
    assert len({line.split()[0] for line in (first, after_the_failure, other_class)}) == 3


def test_a_skip_is_placed_at_its_test(run):
    assert "SKIPPED [1] test_continuous.py:" in run.output
