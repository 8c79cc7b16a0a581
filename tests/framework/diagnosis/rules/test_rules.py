"""NCCL's rules on gloo, end to end."""

import re
import sys
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from pytest_c10d.protocol.rules import NCCL_RULES

ALWAYS, SOMETIMES = "always wrong:", "sometimes wrong"
LAZY, EAGER = "always wrong on lazy communicators", "always wrong on eager communicators"
FINDINGS = {
    "transposed": ("layout", ALWAYS, ".contiguous()"),
    "misread_layout": ("layout", ALWAYS, "for raw memory"),
    "pieces_with_gaps": ("layout", "always wrong from torch 2.15", "all_gather refuses"),
    "memory_order_differs": ("layout", ALWAYS, "has the strides (60, 1, 15, 3)"),
    "transposed_on_one_side": ("layout", ALWAYS, "the elements are scrambled"),
    "bitwise": ("reduce-op", ALWAYS, "refuses BOR"),
    "int16": ("dtype", ALWAYS, "refuses int16"),
    "sparse_gradients": ("dtype", ALWAYS, "refuses sparse"),
    "no_source": ("operation", ALWAYS, "with no source"),
    "monitored_barrier": ("operation", SOMETIMES, "torch is 2.14 or later"),
    "larger_buffer": ("recv-size", SOMETIMES, "4 elements meets a buffer of 8"),
    "second_handle": ("batch-handle", ALWAYS, "one handle"),
    "receive_first": ("crosswise", ALWAYS, "batch_isend_irecv"),
    "send_first": ("crosswise", SOMETIMES, "too large for NCCL's buffers): "),
    "cold_ring": ("crosswise", LAZY, "buffers) on eager ones"),
    "tags": ("tags", ALWAYS, "with tag 5 lands in the receive with tag 6"),
    "cold_groups": ("group-order", LAZY, "the same order on every rank"),
    "warm_groups": ("group-order", SOMETIMES, "side by side"),
    "transfer_and_collective": ("group-order", ALWAYS, "irecv("),
    "receive_ahead_of_a_collective": ("group-order", EAGER, "side by side) on lazy ones"),
    "batch_on_one_side": ("mixed-batch", LAZY, "rank 0's batch never meets rank 1's plain call"),
    "first_batch": ("first-batch", f"{LAZY}:", "eager from torch 2.15"),
    "never_waited": ("in-flight", SOMETIMES, "div_ writes"),
    "view": ("in-flight", SOMETIMES, "sum reads"),
    "list": ("in-flight", SOMETIMES, "tolist reads"),
    "print": ("in-flight", SOMETIMES, "repr reads"),
    "optimizer": ("in-flight", SOMETIMES, "step"),
    "send_buffer": ("in-flight", SOMETIMES, "zero_ writes a buffer of an async isend"),
    "send_buffer_after_a_barrier": ("in-flight", SOMETIMES, "race) on lazy communicators"),
    "other_group": ("in-flight", SOMETIMES, "broadcast "),
    "future": ("in-flight", SOMETIMES, "sum reads"),
    "gradient_hook": ("in-flight", SOMETIMES, "call wait()"),
    "then_dies": ("in-flight", SOMETIMES, "sum reads"),
}
ONE_FOR_EACH_RULE = (
    *("misread_layout", "bitwise", "int16", "no_source", "larger_buffer", "second_handle"),
    *("receive_first", "tags", "cold_groups", "batch_on_one_side", "first_batch", "never_waited"),
)
THE_REST = [name for name in FINDINGS if name not in ONE_FOR_EACH_RULE]


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().add("nccl_bugs", "nccl_healthy")
    chosen = " or ".join(f"test_{name}[" for name in ONE_FOR_EACH_RULE)
    return project.run("--c10d-rules= NCCL", "-k", f"{chosen} or (healthy and not compiled)")


@pytest.fixture(scope="module")
def whole(new_project):
    return new_project().add("nccl_bugs").run("--c10d-rules=nccl")


def report(run, name):
    [found] = [it for test, it in run.results.items() if re.match(rf"test_{name}\[.*bug", test)]
    assert found.outcome == "failed"
    return found.text.partition("\nReproduce with")[0]


def check_bug_and_twin(run, name):
    rule, when, words = FINDINGS[name]
    text = report(run, name)
    assert re.search(rf"on NCCL this is {when}.*\[{rule}\]", text), text
    assert words in text
    assert "nccl_bugs.py:" in text
    [twin] = [it for test, it in run.results.items() if re.match(rf"test_{name}\[.*twin", test)]
    assert (twin.outcome, twin.text) == ("passed", "")


@pytest.mark.parametrize("name", ONE_FOR_EACH_RULE)
def test_a_rule_names_its_bug_and_not_the_twin(run, name):
    check_bug_and_twin(run, name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", THE_REST)
def test_a_further_bug_is_named_and_not_its_twin(whole, name):
    check_bug_and_twin(whole, name)


def test_the_wording(run):
    assert_expected_inline(
        re.sub(r"py:\d+", "py:N", report(run, "never_waited")),
        """\
on NCCL this is sometimes wrong (it is a race): div_ writes a buffer of an async all_reduce that is still in flight [in-flight].

rank  call                         at
0     all_reduce(float32[4], SUM)  test_nccl_bugs.py:N  has not been waited for
0     div_                         test_nccl_bugs.py:N  writes its buffer
1     all_reduce(float32[4], SUM)  test_nccl_bugs.py:N  has not been waited for
1     div_                         test_nccl_bugs.py:N  writes its buffer

Fix: call wait() on its handle first.
To allow it: ranks(rules="nccl -in-flight"), or --c10d-rules=nccl,-in-flight
""",
    )
    assert_expected_inline(
        re.sub(r"py:\d+", "py:N", report(run, "receive_first")),
        """\
on NCCL this is always wrong: the ranks' transfers wait for each other, and hang [crosswise].

rank  call                             at
0     irecv(float32[4], src=1, tag=0)  test_nccl_bugs.py:N  waits for a peer
0     isend(float32[4], dst=1, tag=0)  test_nccl_bugs.py:N  is held up behind it
1     irecv(float32[4], src=0, tag=0)  test_nccl_bugs.py:N  waits for a peer
1     isend(float32[4], dst=0, tag=0)  test_nccl_bugs.py:N  is held up behind it

Fix: put them in one batch_isend_irecv, or let one side send first and the other receive first.
To allow it: ranks(rules="nccl -crosswise"), or --c10d-rules=nccl,-crosswise
""",
    )


@pytest.mark.exhaustive
def test_without_the_rules_all_pass(project):
    # Gloo takes a transposed whole for raw memory too, but nothing here looks at the values.
    project.add("nccl_bugs").run("-k", "not twin").assert_all_passed(len(FINDINGS))


def test_no_false_alarms(run):
    assert run.outcomes_in("test_nccl_healthy.py") == {"passed"}, run.output


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="needs a compiler")
def test_no_false_alarms_in_compiled_code(project):
    project.add("nccl_healthy").run("--c10d-rules=nccl", "-k", "compiled").assert_all_passed(1)


def test_every_rule_is_tested_and_in_the_manual():
    manual = (Path(__file__).parents[4] / "docs" / "nccl-rules.md").read_text(encoding="utf-8")
    assert {rule for rule, _, _ in FINDINGS.values()} == NCCL_RULES
    assert [rule for rule in NCCL_RULES if f"| `{rule}` |" not in manual] == []


def test_an_unknown_rule_is_refused(project):
    assert "did you mean '-tags'?" in project.run("--c10d-rules=nccl,tags").output
