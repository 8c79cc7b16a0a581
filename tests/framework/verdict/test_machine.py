"""The transitions that the drawn scripts do not reach. No process is started."""

import copy

import pytest

from pytest_c10d.diagnosis.findings import History, Mismatch, Unmatched, Violations
from pytest_c10d.protocol.orders import HangUp, Leave, RunPhase, Stop
from pytest_c10d.protocol.reports import Exited, Failure, Report
from pytest_c10d.verdict import events
from pytest_c10d.verdict.events import Asked, Examined, Interrupted, Kill, Plan, Send, Tick
from pytest_c10d.verdict.machine import step
from pytest_c10d.verdict.results import RankResult
from pytest_c10d.verdict.state import State

BOTH = frozenset({0, 1})
WRONG = {"outcome": "failed", "failures": (Failure("wrong", "assert 0"),)}
LEFT = Examined(unmatched=Unmatched((), History()))


class Life:
    """Two ranks that have passed their setup, and have been asked for the call."""

    def __init__(self, **plan):
        self.state, self.now = State.before(Plan(2, 100, 60, **plan)), 1
        self.feed(Asked("setup"))
        for _ in ("start", "join", "setup"):
            self.end()
        self.feed(Asked("call"))

    def feed(self, *some, after=0):
        self.now += after
        for event in some:
            before, unchanged = self.state, copy.copy(self.state)
            self.state = step(before, event, self.now)
            assert before == unchanged
        return self

    def report(self, rank, **fields):
        return self.feed(RankResult(rank, Report(self.state.result.phase, **fields)))

    def end(self, examined=None, **fields):
        for rank in sorted(self.state.wait.ranks):
            self.report(rank, **fields)
        return self.feed(Tick(), examined or Examined())

    def orders(self):
        return [action.order for action in self.state.actions if isinstance(action, Send)]

    def outcomes(self):
        return [self.state.verdicts[when].outcome for when in ("call", "teardown")]


@pytest.mark.parametrize(
    ("plan", "examined", "report", "then"),
    [
        ({"isolation": "process"}, {}, {}, "exit"),
        ({"isolation": "group"}, {}, {}, "destroy"),
        ({"isolation": "group"}, {}, WRONG, "abandon"),
        ({"isolation": "group"}, {"has_refusal": True}, {}, "destroy"),
        ({"isolation": "group", "refusal_spoils": "reuse"}, {"has_refusal": True}, {}, "exit"),
        ({"refusal_spoils": "destroying"}, {"has_refusal": True}, {}, "abandon"),
        ({"isolation": "none"}, {}, {"group_intact": True}, "keep the group"),
        ({"isolation": "none"}, {}, {}, "destroy"),
        ({"isolation": "none"}, {"unmatched": LEFT.unmatched}, {"group_intact": True}, "exit"),
        ({"isolation": "none"}, {"has_spoilt_a_group": True}, {"group_intact": True}, "destroy"),
    ],
)
def test_what_becomes_of_the_ranks(plan, examined, report, then):
    life = Life(**plan).end().feed(Asked("teardown")).end(Examined(**examined), **report)
    ways = {(True, True): "exit", (False, True): "destroy", (True, False): "abandon"}
    leaves = [ways[order.exit, order.destroy] for order in life.orders()]
    assert (leaves or ["keep the group"]) == [then]
    state = life.end().state if leaves else life.state
    assert (state.stage, state.keeps_ranks) == ("over", then in ("destroy", "keep the group"))


@pytest.mark.parametrize(("in_teardown", "call"), [(LEFT, "failed"), (Examined(), "passed")])
def test_an_unmatched_call_fails_the_call_unless_teardown_matches_it(in_teardown, call):
    life = Life(is_diagnosed=True, isolation="group").end(LEFT)
    assert life.orders() == [RunPhase("teardown", 100)]
    assert life.end(in_teardown).feed(Asked("teardown")).end().outcomes() == [call, "passed"]
    assert not life.state.keeps_ranks


@pytest.mark.parametrize(
    ("exits", "status", "outcome"),
    [
        ("crash", 0, "failed"),
        ("left to the test", 3, "passed"),
    ],
)
def test_an_exit_means_what_the_body_says(exits, status, outcome):
    life = Life(exits=exits).feed(RankResult(1, exited=Exited(status))).end()
    assert life.state.verdicts["call"].outcome == outcome


@pytest.mark.parametrize(("status", "outcome"), [(0, "failed"), (1, "passed")])
def test_a_finding_only_explains_an_exit_that_the_test_will_hear_of(status, outcome):
    life = Life(exits="left to the test").feed(RankResult(1, exited=Exited(status)))
    verdict = life.end(Examined(Mismatch("op", {}))).state.verdicts["call"]
    assert (verdict.outcome, verdict.kinds) == (outcome, ("wrong",))


def test_a_busy_peer_gets_a_grace_then_a_stop_and_then_is_killed():
    life = Life().report(0, **WRONG)
    assert life.feed(Tick(), after=2).state.stage == "running"
    life.feed(Tick(), Examined(), after=1)
    assert [(one.ranks, type(one.order)) for one in life.state.actions] == [({1}, Stop)]
    assert life.feed(Tick(), after=2).state.actions == (Kill(frozenset({1})),)
    assert life.feed(Asked("teardown")).state.actions[-1] == Send({0}, RunPhase("teardown", 5))


def test_a_slow_teardown_after_a_stopped_failure_is_only_a_note():
    life = Life().report(0, **WRONG).feed(Tick(), Examined(), after=3)
    life.report(1, outcome="stopped").feed(Tick(), Asked("teardown")).report(0)
    life.feed(Tick(), Examined(), after=5).report(1, outcome="stopped").feed(Tick())
    assert events.Note("teardown on rank 1 was cut short after 5 s") in life.state.actions
    assert life.end().outcomes() == ["failed", "passed"]


def test_with_no_trace_a_failed_rank_hangs_up_after_a_second():
    life = Life().report(0, **WRONG)
    assert life.feed(events.Held(None), after=0.5).orders() == []
    assert [type(order) for order in life.feed(events.Held(None), after=1).orders()] == [HangUp]


@pytest.mark.parametrize(
    ("report", "outcome"), [({}, "failed"), ({"outcome": "skipped"}, "skipped")]
)
def test_violations_fail_a_test_unless_every_rank_skipped(report, outcome):
    life = Life().end(Examined(violations=Violations([])), **report)
    assert life.state.verdicts["call"].outcome == outcome


def test_a_warning_that_is_an_error_fails_a_pass_and_adds_to_a_failure():
    passed, failed = (Life().end(**it).feed(events.Warned("large")) for it in ({}, WRONG))
    assert passed.state.verdicts["call"].outcome == "failed"
    assert failed.state.verdicts["call"].notes == ("large",)


def test_ctrl_c_lets_the_ranks_tear_down_for_a_while():
    life = Life(isolation="group").feed(Interrupted(gently=True))
    assert [type(order) for order in life.orders()] == [Stop, Leave]
    assert life.feed(RankResult(0, exited=Exited(0)), Tick(), after=4).state.stage == "abandoning"
    state = life.feed(Tick(), after=1).state
    assert (state.stage, state.actions, state.keeps_ranks) == ("over", (Kill(BOTH),), False)


@pytest.mark.parametrize(("report", "is_kept"), [({}, True), (WRONG, False)])
def test_kept_ranks_give_up_their_group_between_tests(report, is_kept):
    life = Life.__new__(Life)
    life.state, life.now = State.before(Plan(2, 100, 60, started=BOTH)), 1
    [order] = life.feed(Asked("start"), Tick(), Examined(), Asked("leave")).orders()
    assert (order.exit, order.destroy) == (False, True)
    assert (life.end(**report).state.stage, life.state.keeps_ranks) == ("over", is_kept)
