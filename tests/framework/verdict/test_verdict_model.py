"""Random scripts against a model of the table in docs/writing-tests.md.

They run on simulated ranks, and in an exhaustive test on real ones. For that, SCRIPTS=1000 draws
that many, and SCRIPTS_SEED other ones.
"""

import json
import os
import random

import pytest

from pytest_c10d.diagnosis.findings import Deadlock, History
from pytest_c10d.protocol.orders import HangUp, Leave, RunPhase, Stop
from pytest_c10d.protocol.reports import Exited, Failure, Report
from pytest_c10d.verdict import events
from pytest_c10d.verdict.decision import Expected
from pytest_c10d.verdict.machine import step
from pytest_c10d.verdict.results import RankResult
from pytest_c10d.verdict.state import State

COUNT = int(os.environ.get("SCRIPTS", "30"))
SEED = int(os.environ.get("SCRIPTS_SEED", "0"))
PHASES = ("setup", "call", "teardown")
MISDEEDS = ("KeyError", "ValueError", "skip", "xfail", "crash", "os._exit", "sys.exit", "hang")
RAISES = ([], [], ["KeyError"], ["RankCrash"], ["RankHang"], ["KeyError", "RankCrash", "RankHang"])
LATE = 3
"""Longer than peers are waited for once a test has failed."""
SLACK = 4


def is_expected(action, xfail):
    if action == "xfail":
        return True
    if xfail is None or action in ("pass", "skip"):
        return False
    if action in ("KeyError", "ValueError"):
        return not xfail["raises"] or action in xfail["raises"]
    return ("RankHang" if action == "hang" else "RankCrash") in xfail["raises"]


def outcome_of_phase(actions, phase, xfail):
    misdeeds = [action for action in actions if action != "pass"]
    if not misdeeds:
        is_marked = phase == "call" and xfail is not None
        return ("failed" if xfail["strict"] else "xpassed") if is_marked else "passed"
    if set(actions) == {"skip"}:
        return "skipped"
    return "xfailed" if all(is_expected(action, xfail) for action in misdeeds) else "failed"


def model(script):
    """The first outcome that is not a pass, unless some phase fails."""
    alive, outcomes = script["ranks"], []
    for phase in PHASES:
        if phase == "call" and outcomes != ["passed"]:
            continue
        actions = [action if when == phase else "pass" for action, when, _ in alive]
        outcomes.append(outcome_of_phase(actions, phase, script["xfail"]))
        alive = [r for r in alive if not (r[1] == phase and r[0] in ("crash", "os._exit"))]
    if "failed" in outcomes:
        return "failed"
    return next((outcome for outcome in outcomes if outcome != "passed"), "passed")


def draw(chance):
    xfail = {"raises": chance.choice(RAISES), "strict": chance.random() < 0.3}
    xfail = xfail if chance.random() < 0.7 else None
    # Mostly what the mark expects, since a false green hides among those.
    expected = [action for action in MISDEEDS if is_expected(action, xfail)]

    def draw_rank():
        action = chance.choice(chance.choices([["pass"], expected, MISDEEDS], [4, 4, 2])[0])
        return action, chance.choices(PHASES, [1, 3, 1])[0], LATE * (chance.random() < 0.15)

    size = chance.randint(2, 4)
    ranks = [draw_rank() for _ in range(size)]
    if chance.random() < 0.15:
        ranks = [(chance.choice(["pass", "skip"]), *ranks[0][1:])] * size
    hangs = any(action == "hang" for action, _, _ in ranks)
    late_phases = {when for _, when, delay in ranks if delay}
    return {
        "ranks": ranks,
        "xfail": xfail,
        "meeting": chance.choice([None, "barrier", "barrier", "store"]),
        "isolation": chance.choice(["process", "group", "none"]),
        "timeout": LATE * len(late_phases) + SLACK if hangs else 120,
    }


class Simulation:
    """Ranks that act out a script as scenarios/scripted.py does, and a controller for them."""

    def __init__(self, script):
        self.script, self.now, xfail = script, 1.0, script["xfail"]
        opt_ins = {"RankCrash": "crash", "RankHang": "hang"}
        expected = Expected()
        if xfail:
            kinds = frozenset(opt_ins[name] for name in xfail["raises"] if name in opt_ins)
            expected = Expected("marked", not xfail["raises"], kinds)
        self.size = len(script["ranks"])
        limits = (script["timeout"], 60)
        self.state = State.before(events.Plan(self.size, *limits, expected, script["isolation"]))
        self.sent = [RankResult(rank, Report("start")) for rank in range(self.size)]
        self.phase, self.acts_at, self.waiting, self.is_broken = "start", {}, set(), False

    def outcome(self):
        outcomes = [self.run("setup")]
        outcomes += [self.run("call")] if outcomes == ["passed"] else []
        outcomes.append(self.run("teardown"))
        assert self.state.stage == "over"
        keeps = self.script["isolation"] != "process" and not self.state.is_out_of_step
        assert self.state.keeps_ranks == keeps
        others = (outcome for outcome in outcomes if outcome != "passed")
        return "failed" if "failed" in outcomes else next(others, "passed")

    def run(self, when):
        self.feed(events.Asked(when))
        while self.state.stage not in ("idle", "over"):
            if self.state.stage == "examining":
                self.feed(events.Examined())
                continue
            self.act()
            while self.sent:
                self.feed(self.sent.pop(0))
            self.feed(events.Tick())
            if self.state.stage == "running" and self.waiting:
                self.diagnose()
            self.now += 0.25
        return self.state.verdicts[when].outcome

    def feed(self, event):
        self.state = step(self.state, event, self.now)
        for action in self.state.actions:
            if isinstance(action, events.SendJobs):
                self.sent += (RankResult(rank, Report("join")) for rank in range(self.size))
            elif isinstance(action, events.Send):
                self.obey(action.ranks, action.order)

    def obey(self, ranks, order):
        self.is_broken |= isinstance(order, (HangUp, Stop))
        if isinstance(order, RunPhase):
            self.phase, self.waiting = order.phase, set()
        for rank in sorted(ranks):
            _, when, delay = self.script["ranks"][rank]
            if isinstance(order, RunPhase):
                self.acts_at[rank] = self.now + delay * (when == order.phase)
            elif isinstance(order, Stop):
                self.acts_at.pop(rank, None)
                self.report(rank, "stopped")
            elif isinstance(order, Leave):
                self.sent.append(RankResult(rank, Report("leave")))

    def act(self):
        for rank in [rank for rank, at in self.acts_at.items() if at <= self.now]:
            action, when, _ = self.script["ranks"][rank]
            action = action if when == self.phase else "pass"
            if action == "hang":
                continue
            del self.acts_at[rank]
            if action == "pass":
                self.waiting.add(rank)
            elif action == "skip":
                self.report(rank, "skipped", skip=("", 0, "scripted"))
            elif action in ("crash", "os._exit"):
                self.sent.append(RankResult(rank, exited=Exited(-15 * (action == "crash"))))
                self.is_broken = True
            else:
                excuse = "expected" if is_expected(action, self.script["xfail"]) else None
                kind = "crash" if action == "sys.exit" else "error"
                self.report(rank, "failed", (Failure(kind, action, expected=excuse),))
        meeting, xfail = self.script["meeting"], self.script["xfail"]
        if meeting == "barrier" and self.is_broken:
            for rank in sorted(self.waiting):
                self.report(rank, "failed", (Failure("error", "closed", source="lost peer"),))
        elif meeting is None or len(self.waiting) == self.size:
            xpass = ("marked", xfail["strict"]) if xfail and self.phase == "call" else None
            for rank in sorted(self.waiting):
                self.report(rank, "passed", xpass=xpass)

    def report(self, rank, *args, **more):
        self.waiting.discard(rank)
        self.sent.append(RankResult(rank, Report(self.phase, *args, **more)))

    def diagnose(self):
        in_a_barrier = self.script["meeting"] == "barrier"
        if self.state.failed:
            self.feed(
                events.Held("hang up" if in_a_barrier else "free" if self.acts_at else "stop")
            )
        elif in_a_barrier and not self.acts_at:
            self.feed(Deadlock((), (), None, History()))


def test_the_state_machine_agrees_with_the_model():
    chance, seen = random.Random(SEED), set()
    for script in (draw(chance) for _ in range(1000)):
        assert Simulation(script).outcome() == model(script), script
        seen.add(model(script))
    assert seen == {"passed", "failed", "skipped", "xfailed", "xpassed"}


@pytest.mark.exhaustive
def test_real_ranks_agree_with_the_model(project):
    chance = random.Random(SEED)
    scripts = [draw(chance) for _ in range(COUNT)]
    project.add("scripted").write("scripts.json", json.dumps(scripts))
    # The scripts mostly sleep, so several workers pay off on any machine.
    process = project.start("-n", str(min(2 + COUNT // 30, 6)), "--maxschedchunk=1")
    run = project.finish(process, seconds=600 + 3 * COUNT)

    assert len(run.results) == COUNT, run.output
    for number, script in enumerate(scripts):
        result = run[f"test_{number}"]
        assert result.outcome == model(script), f"{number}: {script}\n{result.text}"
    assert run.status == ("failed" in map(model, scripts))
