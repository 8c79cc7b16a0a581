"""The verdict, as tables and properties. No process is started."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_c10d import KnownFailure
from pytest_c10d.diagnosis.findings import Deadlock, History, Mismatch
from pytest_c10d.protocol.reports import Exited, Failure, Report
from pytest_c10d.protocol.trace import TracedCall
from pytest_c10d.verdict.decision import Expected, decide
from pytest_c10d.verdict.results import PhaseResult, RankResult
from pytest_c10d.verdict.wording import explain

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)


def raised(kind, message, **more):
    return {"report": Report("call", "failed", (Failure(kind, message, **more),))}


STATES = {
    "pass": {"report": Report("call")},
    "skip": {"report": Report("call", "skipped", skip=("file.py", 1, "Skipped: why"))},
    "wrong": raised("wrong", "assert 1 == 2"),
    "error": raised("error", "KeyError: 1"),
    "expected": raised("error", "ValueError: 1", expected="foretold"),
    "lost": raised("error", "RuntimeError: Connection closed by peer", source="lost peer"),
    "bare": {"report": Report("call", "failed")},
    "exit0": {"exited": Exited(0)},
    "segv": {"exited": Exited(-11)},
    "pass_then_exit": {"report": Report("call"), "exited": Exited(0)},
    "late_pass": {"report": Report("call"), "stopped": "busy"},
    "late_error": raised("error", "OSError: 1", source="communication") | {"after_hang_up": True},
    "waiting": {"stopped": "waiting"},
    "busy": {},
    "missing": None,
}
worlds = st.lists(st.sampled_from(sorted(STATES)), min_size=1, max_size=6)
MISMATCH = Mismatch("op", {n: TracedCall(op, ((), "0", 0), 2, 0) for n, op in enumerate("ab")})
findings = st.sampled_from([None, MISMATCH, Deadlock((), (), MISMATCH, History())])


def phase(states, finding=None):
    ranks = [RankResult(n, **STATES[s]) for n, s in enumerate(states) if STATES[s] is not None]
    return PhaseResult("call", len(states), tuple(ranks), finding=finding)


@seeded
@given(worlds, findings)
def test_only_a_pass_from_every_rank_passes(states, finding):
    verdict = decide(phase(states, finding), Expected())
    assert (verdict.outcome == "passed") == (set(states) == {"pass"} and not finding)
    assert (verdict.outcome == "skipped") == (set(states) == {"skip"} and not finding)
    assert phase(states, finding).is_clean == (verdict.outcome == "passed")


@seeded
@given(st.integers(1, 8), st.data())
def test_one_bad_rank_among_passes_fails(size, data):
    states = ["pass"] * size
    states.insert(data.draw(st.integers(0, size)), data.draw(worlds)[0])
    assert (decide(phase(states), Expected()).outcome != "passed") == (set(states) != {"pass"})


@seeded
@given(worlds, findings)
def test_every_failure_has_a_cause_that_can_be_told(states, finding):
    verdict = decide(phase(states, finding), Expected())
    if verdict.outcome in ("failed", "xfailed"):
        assert verdict.kinds
        assert explain(verdict)[0]


@seeded
@given(worlds)
def test_a_plain_xfail_never_excuses_a_crash_or_an_unexpected_error(states):
    verdict = decide(phase(states), Expected("", any_exception=True))
    if {"exit0", "segv", "pass_then_exit", "error", "wrong", "busy", "late_pass"} & set(states):
        assert verdict.outcome == "failed"


@pytest.mark.parametrize(
    ("states", "summary"),
    [
        (["lost", "segv"], "rank 1 was killed by SIGSEGV in the test"),
        (["lost", "wrong", "busy"], "rank 1: assert 1 == 2"),
        (["lost", "lost"], "rank 0, rank 1: RuntimeError: Connection closed by peer"),
        (["late_error", "error"], "rank 1: KeyError: 1"),
        (["skip", "busy"], "only rank 0 skipped: why"),
        (["pass", "missing"], "rank 1 gave no report in the test"),
    ],
)
def test_the_first_cause(states, summary):
    assert explain(decide(phase(states), Expected()))[0] == summary


@pytest.mark.parametrize(
    ("states", "entry", "outcome"),
    [
        (["wrong", "lost"], {}, "xfailed"),
        (["wrong", "segv"], {}, "failed"),
        (["wrong", "segv"], {"kind": ("wrong", "crash")}, "xfailed"),
        (["error", "pass"], {}, "failed"),
        (["pass", "busy"], {"kind": "hang"}, "xfailed"),
        (["wrong", "waiting"], {}, "xfailed"),
        (["wrong", "busy"], {}, "failed"),
        (["pass", "pass"], {}, "failed"),
        (["pass", "pass"], {"torch": ("2.10", "2.13")}, "failed"),
        (["pass", "pass"], {"torch": "2.10"}, "xpassed"),
        (["skip", "skip"], {}, "skipped"),
    ],
)
def test_known_failures(states, entry, outcome):
    known = [KnownFailure("test_x", "a reason", **entry)]
    verdict = decide(phase(states), Expected(known=known, torch_version="2.13.0+cpu"))
    assert verdict.outcome == outcome
