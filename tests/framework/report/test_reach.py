"""The summary says what the checks have left out, and they leave out no more than they must."""

import sys

import pytest
from expecttest import assert_expected_inline

from pytest_c10d.diagnosis.call_log import CallLog
from pytest_c10d.protocol.remarks import remark
from pytest_c10d.protocol.trace import TracedCall
from pytest_c10d.report.reach import Reach

FAR = 20_010


@pytest.fixture(scope="module")
def run(new_project):
    if sys.platform != "linux":
        pytest.skip("adoption is tried on Linux only")
    options = ("--c10d-adopt", "--c10d-rules=nccl")
    return new_project().add("unchecked").run(*options, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_the_summary_names_what_the_rules_did_not_check(run):
    lines = [line[6:] for line in run.output.splitlines() if line.startswith("c10d: ")][1:]
    assert_expected_inline(
        "\n".join(lines).replace("test_unchecked.py::", ""),
        """\
NCCL's rules checked 5 of 5 tests, 1 of them only in part
not checked by the rules: test_group_that_names_gloo: the group made at test_unchecked.py:11, which asks for gloo
adopted 2 of 5 tests, and 1 more were skipped
not adopted: 2 tests, such as test_group_like_the_default[gloo-2]: it runs on this runner already
watched 1, and left 0 unchecked""",  # noqa: E501
    )


def test_a_group_with_the_default_groups_backend_is_held_to_the_rules(run):
    assert "refuses BOR" in run["test_group_like_the_default"].text
    assert run["test_group_that_names_gloo"].outcome == "passed"


def test_fsdp_ranks_that_gather_other_modules_are_a_mismatch(run):
    text = run["test_layers_of_one_size"].text
    assert text.startswith("mismatch in the module of ")
    assert "rank 0 gathers 'left', rank 1 gathers 'right'" in text


def log_of_a_rank_far_ahead(odd_position):
    log, group = CallLog(2), ((), "0", 0)
    for rank in range(2):
        for position in range(FAR):
            reduce_op = "MAX" if (rank, position) == (1, odd_position) else "SUM"
            log.add(rank, TracedCall("all_reduce", group, 2, position, reduce_op=reduce_op))
    log.settle()
    return log


def test_the_first_calls_of_a_rank_far_ahead_are_compared():
    assert log_of_a_rank_far_ahead(0).found_mismatch().aspect == "reduce_op"


def test_the_summary_says_what_was_past_the_limit():
    log, reach = log_of_a_rank_far_ahead(FAR - 5), Reach(wants_rules=False)
    gaps = [("off", [(one.what, one.by_the_rules) for one in log.unchecked])]
    report = pytest.TestReport("test_it", ("", 0, ""), {}, "passed", None, "call")
    remark(report, reach=gaps)
    reach.add(report)
    assert log.found_mismatch() is None
    what = "the collectives that a rank made while it was 20,000 ahead of a peer"
    assert reach.lines() == [f"not compared: test_it: {what}"]
