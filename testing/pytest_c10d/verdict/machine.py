"""The life of a test, as one pure function. Every verdict on ranks is made by `step`.

The phases are start, join, setup, call, teardown and leave. Each goes through the stages of
`_TRANSITIONS`. After each of pytest's own three phases the machine is idle, until pytest asks for
the next.
"""

from collections.abc import Callable
from typing import Any, Literal

from ..diagnosis.findings import Deadlock, Finding, Mismatch
from ..protocol.orders import HangUp, Leave, Phase, RunPhase, Stop, When
from ..protocol.reports import Report
from ..protocol.text import name_ranks
from . import events, results
from .causes import disagreement
from .decision import Verdict, decide, warned, worst
from .events import Kill, Send
from .results import PhaseResult, Problem, RankResult
from .state import Stage, State, Wait

CLEAN_UP_SECONDS = 5.0
"""How long teardown may take once a test has been stopped."""
_LEAST_GROUP_SECONDS = 20.0
"""Making and destroying the group is not the test's time, so a short deadline does not apply."""
_GRACE = 2.5
"""Once a test is lost, how long running peers have to fail in ways of their own."""
_BLIND_WAIT = 1.0
"""With no trace, how long after a failure its peers are taken to be waiting for it."""
_ANSWER_WAIT = 2.0


def step(state: State, event: events.Event, now: float) -> State:
    """The next state, with the `actions` that lead on from it. `state` is left as it was."""
    state = State(**vars(state))
    state.now, state.actions = now, ()
    if isinstance(event, events.Interrupted):
        _interrupt(state, event)
    else:
        _TRANSITIONS[state.stage, type(event)](state, event)
    return state


def reported_in(phase: Phase) -> When:
    """The phase of pytest's that it counts as a part of."""
    return "setup" if phase in ("start", "join") else "teardown" if phase == "leave" else phase


def _ask(state: State, asked: events.Asked) -> None:
    state.asked, plan = asked, state.plan
    if asked.phase in ("start", "setup"):
        _begin(state, "start", plan.start_timeout)
        kept = (RankResult(rank, Report("start")) for rank in sorted(plan.started - plan.absent))
        state.result = state.result.with_ranks(*kept)
        state.wait = state.wait._replace(ranks=state.present - plan.started)
    elif asked.phase == "leave":
        _leave(state, exit=False)
    elif state.deadline is None or state.unmatched_call:
        _leave(state, exit=True)
    else:
        _run(state, reported_in(asked.phase))


def _begin(state: State, phase: Phase, seconds: float, limit: float | None = None) -> None:
    if phase in ("teardown", "leave"):
        # Clean-up would wait for a frozen rank.
        state.actions += (Kill(frozenset(state.result.departed)),)
    failed_at = state.now if state.failed else None
    state.result = state.result._replace(
        phase=phase, ranks=(), expired=None, finding=None, follows_failure=bool(state.failed)
    )
    state.stage = "running"
    state.wait = Wait(state.present, state.now + seconds, limit or seconds, failed_at)


def _run(state: State, phase: When) -> None:
    assert state.deadline is not None
    left, limit = state.deadline - state.now, state.plan.timeout
    if _is_only_clean_up(state) or (state.is_out_of_step and left < CLEAN_UP_SECONDS):
        left = limit = CLEAN_UP_SECONDS
    _begin(state, phase, left, limit)
    next_test = state.asked.next_test if _may_keep(state) else None
    state.actions += (Send(state.present, RunPhase(phase, left, next_test)),)


def _leave(state: State, *, exit: bool) -> None:
    limit = state.plan.leave_timeout or _group_seconds(state)
    # Destroying a group waits for its unfinished calls, which after a failure never finish.
    is_stuck = state.examined.has_refusal and state.plan.refusal_spoils == "destroying"
    destroy = not (state.is_out_of_step or state.result.departed or is_stuck)
    _begin(state, "leave", limit)
    state.actions += (Send(state.present, Leave(limit, exit, destroy)),)
    state.keeps_ranks = not exit


def _hear(state: State, new: RankResult) -> None:
    """While every failure is an expected one the rest are heard out, since any may yet fail."""
    new = new._replace(after_hang_up=bool(new.report and state.hung_up))
    state.result = result = results.add(state.result, new, state.plan.exits)
    if not (new.report and new.report.will_exit):
        state.wait = state.wait._replace(ranks=state.wait.ranks - {new.rank})
    if failed := {known.rank for known in result.ranks if known.has_failed}:
        state.failed |= failed
        wait, now = state.wait, state.now
        so_far = decide(result._replace(absent=result.absent | wait.ranks), state.plan.expected)
        lost_at = (wait.lost_at or now) if so_far.outcome == "failed" else None
        state.wait = wait._replace(failed_at=wait.failed_at or now, lost_at=lost_at)


def _tick(state: State, _: events.Tick) -> None:
    wait = state.wait
    if not wait.ranks or (wait.lost_at and state.now >= wait.lost_at + _GRACE):
        _end(state)
    elif not wait.lost_at and state.now >= wait.until:
        state.result = state.result._replace(expired=wait.limit)
        _end(state)


def _find(state: State, found: Finding) -> None:
    state.result = state.result._replace(finding=found)
    _end(state)


def _free_peers(state: State, held: events.Held) -> None:
    """Failed ranks break their connections, so that peers which wait for them raise."""
    is_long = state.now - (state.wait.failed_at or state.now) > _BLIND_WAIT
    hold = held.hold or ("hang up" if is_long else "free")
    # Whoever then fails for the broken connection may in turn hold up others.
    if (hold in ("hang up", "stop") or state.hung_up) and (fresh := state.failed - state.hung_up):
        state.hung_up |= fresh
        state.actions += (Send(fresh & state.present, HangUp()),)
    elif hold == "stop":
        _end(state, "waiting")


def _end(state: State, stopped: Literal["busy", "waiting"] = "busy") -> None:
    busy = (state.result.of(rank)._replace(stopped=stopped) for rank in sorted(state.wait.ranks))
    state.result, state.stage = state.result.with_ranks(*busy), "examining"


def _examine(state: State, examined: events.Examined) -> None:
    result, state.examined = state.result, examined
    is_skipped = {report.outcome for report in result.reports} == {"skipped"}
    violations = None if state.is_out_of_step or is_skipped else examined.violations
    finding = result.finding or examined.mismatch or disagreement(result) or violations
    stacks = (result.of(rank)._replace(stack=stack) for rank, stack in examined.stacks.items())
    state.result = result.with_ranks(*stacks)._replace(finding=finding, evidence=examined.evidence)
    if state.wait.ranks and result.phase not in ("start", "leave"):
        state.actions += (Send(state.wait.ranks, Stop()),)
        state.stage, state.wait = "stopping", Wait(state.wait.ranks, state.now + _ANSWER_WAIT)
    else:
        _conclude(state)


def _hear_the_stopped(state: State, new: RankResult) -> None:
    """Its answer tells what it had been failing with."""
    result, known = state.result, state.result.of(new.rank)
    departure = new.report.departure if new.report else None
    if new.exited or departure:
        result = result.without(new.rank, departure)
    stack, after_hang_up = known.stack or new.stack, bool(new.report and state.hung_up)
    new = new._replace(stopped=known.stopped, stack=stack, after_hang_up=after_hang_up)
    state.result = result.with_ranks(new)
    state.wait = state.wait._replace(ranks=state.wait.ranks - {new.rank})


def _tick_while_stopping(state: State, _: events.Tick) -> None:
    if state.wait.ranks and state.now < state.wait.until:
        return
    if state.stage == "stopping":
        _conclude(state)
    else:
        _interrupt(state, events.Interrupted(gently=False))


def _conclude(state: State) -> None:
    """No rank is busy with the phase any more. Decide it, and begin the next or go idle."""
    plan, silent, stopped = state.plan, state.wait.ranks, state.result.stopped
    state.actions += (Kill(silent),)
    state.result = result = state.result._replace(absent=state.result.absent | silent)
    # A rank that is stopped breaks its connections.
    state.failed, state.hung_up = state.failed | stopped, state.hung_up | stopped
    state.stage, unmatched = "idle", state.examined.unmatched
    # Anything else that has gone wrong would explain an unmatched call.
    is_checked = plan.is_diagnosed and plan.exits != "left to the test" and not state.is_out_of_step
    is_due = result.phase in ("call", "teardown") and not state.unmatched_call
    if unmatched and is_checked and is_due and result.is_clean:
        result = result._replace(finding=unmatched)
        if result.phase == "call":
            state.unmatched_call = result
            _run(state, "teardown")
            return
    if result.phase == "teardown" and (call := state.unmatched_call):
        _record(state, call if unmatched else call._replace(finding=None))
        _record(state, result._replace(finding=None, follows_failure=True) if unmatched else result)
        return
    if result.phase == "teardown" and result.expired and _is_only_clean_up(state):
        text = f"teardown on {name_ranks(stopped)} was cut short after {result.expired:g} s"
        state.actions, result = (*state.actions, events.Note(text)), result._replace(expired=None)
    _go_on(state, _record(state, result))


def _record(state: State, result: PhaseResult) -> Verdict:
    verdict, when = decide(result, state.plan.expected), reported_in(result.phase)
    if any(isinstance(cause, Finding | Problem) for cause in verdict.causes):
        state.failed = frozenset(range(result.size))
    state.verdicts = {**state.verdicts, when: worst([state.verdicts.get(when), verdict])}
    return verdict


def _go_on(state: State, verdict: Verdict) -> None:
    result, examined, plan = state.result, state.examined, state.plan
    if result.phase == "start" and verdict.outcome == "passed" and state.asked.phase == "setup":
        state.actions += (events.SendJobs(_group_seconds(state)),)
        _begin(state, "join", _group_seconds(state))
    elif result.phase == "join" and verdict.outcome == "passed":
        state.deadline = state.now + plan.timeout
        _run(state, "setup")
    elif result.phase == "teardown":
        is_spoilt = examined.has_refusal and plan.refusal_spoils != "nothing"
        keep = _may_keep(state) and not (result.departed or is_spoilt)
        if keep and plan.isolation == "none" and all(one.group_intact for one in result.reports):
            # With no trace, unequal counts are the only sign of a call that is still open.
            is_uneven = not plan.is_traced and len({one.group_calls for one in result.reports}) > 1
            keep = not (is_uneven or examined.unmatched)
            # A spoilt group is replaced, as every group is at the next level of isolation.
            if keep and not examined.has_spoilt_a_group:
                state.stage, state.keeps_ranks = "over", True
                return
        _leave(state, exit=not keep)
    elif result.phase == "leave":
        state.stage = "over"
        state.keeps_ranks &= not (state.is_out_of_step or result.departed)


def _warn(state: State, event: events.Warned) -> None:
    when = reported_in(state.asked.phase)
    state.verdicts = {**state.verdicts, when: warned(state.verdicts[when], event.text)}


def _interrupt(state: State, interrupted: events.Interrupted) -> None:
    phase = state.result.phase
    if interrupted.gently and state.stage not in ("abandoning", "over") and phase != "start":
        if phase not in ("teardown", "leave"):
            state.actions += (Send(state.present, Stop()),)
        leave = Leave(CLEAN_UP_SECONDS, exit=True, destroy=False)
        state.actions += (Send(state.present, leave),)
        state.stage, state.wait = "abandoning", Wait(state.present, state.now + CLEAN_UP_SECONDS)
    else:
        state.actions += (Kill(frozenset(range(state.plan.size))),)
        state.stage, state.keeps_ranks = "over", False


def _hear_the_abandoned(state: State, new: RankResult) -> None:
    if new.exited:
        state.wait = state.wait._replace(ranks=state.wait.ranks - {new.rank})


def _may_keep(state: State) -> bool:
    return state.plan.isolation != "process" and not state.is_out_of_step


def _is_only_clean_up(state: State) -> bool:
    """The test has failed and was stopped, so a teardown that is slow adds nothing to that."""
    return state.has_failed and any(one.result.stopped for one in state.verdicts.values())


def _group_seconds(state: State) -> float:
    least = _LEAST_GROUP_SECONDS + state.plan.size
    return least if state.has_failed else max(state.plan.timeout, least)


_TRANSITIONS: dict[tuple[Stage, type], Callable[[State, Any], None]] = {
    ("idle", events.Asked): _ask,
    ("idle", events.Warned): _warn,
    ("running", RankResult): _hear,
    ("running", events.Tick): _tick,
    ("running", Deadlock): _find,
    ("running", Mismatch): _find,
    ("running", events.Held): _free_peers,
    ("examining", events.Examined): _examine,
    ("stopping", RankResult): _hear_the_stopped,
    ("stopping", events.Tick): _tick_while_stopping,
    ("abandoning", RankResult): _hear_the_abandoned,
    ("abandoning", events.Tick): _tick_while_stopping,
    ("over", events.Warned): _warn,
}
"""`Interrupted` may come at any stage."""
