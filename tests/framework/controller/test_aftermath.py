"""One rank's failure, expected or not, neither hides another's nor is blamed for it."""

import os
import re
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def run(new_project, start):
    # Every test here ends its ranks, so each costs a new interpreter where they are spawned.
    some = "waits and (barrier or store) or teardown_of or imperative or finally"
    everything = start.endswith("fork") or not hasattr(os, "fork")
    return new_project().add("aftermath").run(start, *([] if everything else ["-k", some]))


def named(run, prefix):
    found = {name: result for name, result in run.results.items() if name.startswith(prefix)}
    assert found, run.output
    return found.items()


def test_a_peer_that_only_waits_is_stopped_and_torn_down(run):
    for name, result in named(run, "test_xfailed"):
        assert result.outcome == "xfailed", f"{name}: {result.text}"
        if name.startswith("test_xfailed_peer_waits["):
            assert "rank 1 tore down" in result.sections, name


def test_the_unexpected_error_fails_the_test_and_comes_first(run):
    for name, result in named(run, "test_failed"):
        assert result.outcome == "failed", name
        text = result.last_text
        assert text.startswith(("rank 1 failed", "rank 0, rank 1 failed")), text
        assert re.search(r"^E .*the real bug", text, re.MULTILINE), text


@pytest.fixture
def whole(run):
    if "test_peer_hangs[gloo-2]" not in run.results:
        pytest.skip("this ran with forked ranks")
    return run


def test_a_hang_is_not_excused_by_a_peers_expected_error(whole):
    assert whole["test_peer_hangs"].outcome == "failed"
    assert whole["test_peer_hangs"].text.startswith("timed out: the deadline of 4 s passed")
    assert whole["test_peers_deadlock_by_themselves"].outcome == "failed"
    assert whole["test_peers_deadlock_by_themselves"].text.startswith("deadlock: a circle")


def test_an_unrelated_failure_keeps_its_traceback(whole):
    text = whole["test_two_unrelated_failures"].text
    assert re.findall(r"^E +\w+: '?the (\w+) bug", text, re.MULTILINE) == ["first", "second"]
    assert "consequence" not in text


def test_a_huge_message_is_cut_and_kept_whole_in_a_file(whole):
    text = whole["test_huge_message"].text
    assert len(text) < 30_000
    assert re.search(r"ValueError: headx.*characters cut.*ytail", text, re.DOTALL)
    assert Path(re.search(r"the whole is in (.*)", text)[1]).stat().st_size > 4_000_000
