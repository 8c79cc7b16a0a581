"""What can be checked of the NCCL description with no GPU."""

import pytest

from pytest_c10d import NCCL
from pytest_c10d.backends import machine


def test_what_was_only_read_is_lenient_and_says_so():
    assert NCCL.known_failures
    for entry in NCCL.known_failures:
        assert not entry.is_strict("2.13")
        assert entry.reason.endswith(("not seen on a GPU", "seen with torch 2.11"))


def test_each_known_failure_matches_a_test(project):
    project.write(
        "test_it.py",
        """
        from pytest_c10d import NCCL, common

        class TestComm(common.AbstractCommTest):
            backend = NCCL
        """,
    )
    run = project.run("-k", "test_indivisible_length", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (run.status, list(run.outcomes().values())) == (0, ["skipped"]), run.output


@pytest.mark.parametrize("is_new", [False, True])
def test_float8_is_expected_to_fail_only_before_sm90(monkeypatch, is_new):
    monkeypatch.setattr(machine, "has_only_sm90_or_later", lambda: is_new)
    entries = [entry for entry in NCCL.known_failures if "float8" in entry.test]
    assert {entry.applies("2.13", "linux") for entry in entries} == {not is_new}
