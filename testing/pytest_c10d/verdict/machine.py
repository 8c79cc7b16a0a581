"""The state machine that takes a test through its phases on its ranks, and makes its verdicts.

`step(state, event, now)` is a pure function: it reads no clock, and touches no process or file.
The controller's `Supervisor` feeds it each event, and carries out the `actions` of the state that
comes back. So every rule about failures and deadlines can be tested without a process.

Phases
------
A test has six phases. All ranks end one phase before any rank begins the next.

    pytest asks for   The ranks run   Which means
    setup             start           New processes start up and collect their tests.
                      join            The ranks make the default process group.
                      setup           pytest's setup. The test's deadline begins here.
    call              call            The test's body.
    teardown          teardown        pytest's teardown.
                      leave           The ranks destroy their groups, and exit unless they are kept.

pytest gets one verdict for each of its three phases: the worst of the phases that it covers. If
start or join does not pass, no more than leave is run. Leave is left out if the ranks keep their
group for the next test.

Stages
------
Each phase goes through the same stages:

    idle --> running --> examining --> stopping --+--> running   the next phase begins at once
                             |                    +--> idle      pytest must ask for the next phase
                             +--------------------+--> over      the test has ended
                               no rank is busy

    running      The machine waits for each rank's report. The wait also ends if time runs out, if
                 the diagnosis finds a deadlock or a mismatch, or if the busy ranks only wait for
                 ranks that have failed.
    examining    The controller reads the traces and stacks, before any busy rank is disturbed.
    stopping     The busy ranks have been sent `Stop`, and have `_ANSWER_WAIT` seconds to answer.
                 A rank that does not answer is killed. In start and leave this stage is skipped,
                 and the busy ranks are killed at once.
    abandoning   After a first Ctrl-C, the ranks have `CLEAN_UP_SECONDS` to tear down and exit.
                 Then the stage is over.

Events
------
`_TRANSITIONS` names the function that handles each event in each stage. Any other pair is a bug in
the caller, and raises KeyError.

    Event                Stages                          Says that
    Asked                idle                            pytest wants its next phase.
    RankResult           running, stopping, abandoning   a rank has reported, or has exited.
    Tick                 running, stopping, abandoning   all that the ranks have sent is fed in.
    Deadlock, Mismatch   running                         the diagnosis has found one.
    Held                 running                         failed ranks do or do not hold up the rest.
    Examined             examining                       the traces and stacks have been read.
    Warned               idle, over                      a filter has made a warning an error.
    Interrupted          any                             the controller cannot go on.

A report never ends a phase by itself. The next `Tick` does, so every report and exit that has
arrived by then counts in the verdict.

Actions
-------
`SendJobs` begins the join phase. `Send` gives ranks an order: `RunPhase`, `Leave`, `HangUp` or
`Stop`. `Kill` ends ranks' processes, and `Note` adds a line to the run's summary.

When a rank fails
-----------------
Its peers may be blocked in a collective that it will never make. Once `Held` says so, the failed
rank is sent `HangUp`. It breaks its connections, so that the peers raise. If they still wait, the
phase ends and they are stopped. Peers that are doing work of their own get `_GRACE` seconds, or
the rest of the deadline while every failure so far is one that the test expects.

If a passing call phase leaves a call unmatched, a fixture's teardown may yet match it. So the
machine runs teardown at once, and only then decides both phases.

Invariants
----------
- `step` never changes the state that it is given. The private functions below change its copy.
- Every stage that waits for ranks has a time limit, in `state.wait.until`.
- Once a verdict has a cause, even an expected one, the ranks are "out of step": their calls may no
  longer match. They still tear down, but they do not destroy their groups, and are not kept.

Example
-------
Rank 1 fails an assertion, while rank 0 waits for it in a barrier:

    Event                              Next stage   Actions
    Asked("call")                      running      Send({0, 1}, RunPhase("call"))
    RankResult(1, the assertion)       running
    Held("hang up")                    running      Send({1}, HangUp())
    RankResult(0, a lost peer)         running
    Tick()                             examining
    Examined()                         idle         Kill(no ranks), since every rank has answered

`state.verdicts["call"]` now has the assertion as its cause, and the lost peer as a consequence.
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
"""The seconds that teardown may take once a test has been stopped."""
_LEAST_GROUP_SECONDS = 20.0
"""The least time for making or destroying the group, to which each rank adds a second.

That work is not the test's own, so a short deadline does not apply to it.
"""
_GRACE = 2.5
"""The seconds that busy ranks get to fail in ways of their own, once the phase is sure to fail."""
_BLIND_WAIT = 1.0
"""Without a trace, busy ranks are taken to wait for a failed rank after this many seconds."""
_ANSWER_WAIT = 2.0
"""The seconds that a rank has to answer `Stop`, before it is killed."""


def step(state: State, event: events.Event, now: float) -> State:
    """Returns the state that follows an event, with the `actions` that the caller must carry out.

    The `state` that is passed in is not changed.
    """
    state = State(**vars(state))
    state.now = now
    state.actions = ()
    if isinstance(event, events.Interrupted):
        _interrupt(state, event)
    else:
        _TRANSITIONS[state.stage, type(event)](state, event)
    return state


def reported_in(phase: Phase) -> When:
    """Returns the phase of pytest's whose report covers this phase."""
    if phase in ("start", "join"):
        return "setup"
    return "teardown" if phase == "leave" else phase


def _ask(state: State, asked: events.Asked) -> None:
    """Begins the first phase of those that pytest has asked for."""
    state.asked = asked
    plan = state.plan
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
    """Enters the running stage of a phase, and waits up to `seconds` for every present rank.

    `limit` is the time limit that a report would name, if that is not `seconds`.
    """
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
    """Has the ranks run one of pytest's phases, in the time that is left until the deadline."""
    assert state.deadline is not None
    left = state.deadline - state.now
    limit = state.plan.timeout
    if _is_only_clean_up(state) or (state.is_out_of_step and left < CLEAN_UP_SECONDS):
        left = limit = CLEAN_UP_SECONDS
    _begin(state, phase, left, limit)
    next_test = state.asked.next_test if _may_keep(state) else None
    state.actions += (Send(state.present, RunPhase(phase, left, next_test)),)


def _leave(state: State, *, exit: bool) -> None:
    """Has the ranks leave their world, and end their processes too if `exit` is set."""
    limit = state.plan.leave_timeout or _group_seconds(state)
    # Destroying a group waits for its unfinished calls, which after a failure never finish.
    is_stuck = state.examined.has_refusal and state.plan.refusal_spoils == "destroying"
    destroy = not (state.is_out_of_step or state.result.departed or is_stuck)
    _begin(state, "leave", limit)
    state.actions += (Send(state.present, Leave(limit, exit, destroy)),)
    state.keeps_ranks = not exit


def _hear(state: State, new: RankResult) -> None:
    """Takes in a rank's report or exit while the phase runs.

    The grace period begins only once the phase is sure to fail. While every failure is an expected
    one, the other ranks are waited for, since any of them may yet fail unexpectedly.
    """
    new = new._replace(after_hang_up=bool(new.report and state.hung_up))
    state.result = result = results.add(state.result, new, state.plan.exits)
    if not (new.report and new.report.will_exit):
        state.wait = state.wait._replace(ranks=state.wait.ranks - {new.rank})
    if failed := {known.rank for known in result.ranks if known.has_failed}:
        state.failed |= failed
        wait = state.wait
        now = state.now
        so_far = decide(result._replace(absent=result.absent | wait.ranks), state.plan.expected)
        lost_at = (wait.lost_at or now) if so_far.outcome == "failed" else None
        state.wait = wait._replace(failed_at=wait.failed_at or now, lost_at=lost_at)


def _tick(state: State, _: events.Tick) -> None:
    """Ends the phase if no rank is busy, or if the grace period or the time limit has passed."""
    wait = state.wait
    if not wait.ranks or (wait.lost_at and state.now >= wait.lost_at + _GRACE):
        _end(state)
    elif not wait.lost_at and state.now >= wait.until:
        state.result = state.result._replace(expired=wait.limit)
        _end(state)


def _find(state: State, found: Finding) -> None:
    """Ends the phase, because the diagnosis has found a deadlock or a mismatch."""
    state.result = state.result._replace(finding=found)
    _end(state)


def _free_peers(state: State, held: events.Held) -> None:
    """Has the failed ranks break their connections, so that the peers which wait for them raise.

    If they have all done so and the peers still wait, it ends the phase.
    """
    is_long = state.now - (state.wait.failed_at or state.now) > _BLIND_WAIT
    hold = held.hold or ("hang up" if is_long else "free")
    still_connected = state.failed - state.hung_up
    # A rank that fails because of a broken connection may hold up others, so it hangs up too.
    if still_connected and (hold in ("hang up", "stop") or state.hung_up):
        state.hung_up |= still_connected
        state.actions += (Send(still_connected & state.present, HangUp()),)
    elif hold == "stop":
        _end(state, "waiting")


def _end(state: State, stopped: Literal["busy", "waiting"] = "busy") -> None:
    """Moves on to examining, and marks each rank that has not reported as `stopped`."""
    busy = (state.result.of(rank)._replace(stopped=stopped) for rank in sorted(state.wait.ranks))
    state.result = state.result.with_ranks(*busy)
    state.stage = "examining"


def _examine(state: State, examined: events.Examined) -> None:
    """Adds what the traces show to the result. Then it stops the busy ranks, or concludes."""
    state.examined = examined
    result = state.result
    is_skipped = {report.outcome for report in result.reports} == {"skipped"}
    violations = None if state.is_out_of_step or is_skipped else examined.violations
    finding = result.finding or examined.mismatch or disagreement(result) or violations
    stacks = (result.of(rank)._replace(stack=stack) for rank, stack in examined.stacks.items())
    state.result = result.with_ranks(*stacks)._replace(finding=finding, evidence=examined.evidence)
    if state.wait.ranks and result.phase not in ("start", "leave"):
        state.actions += (Send(state.wait.ranks, Stop()),)
        state.stage = "stopping"
        state.wait = Wait(state.wait.ranks, state.now + _ANSWER_WAIT)
    else:
        _conclude(state)


def _hear_the_stopped(state: State, new: RankResult) -> None:
    """Takes in a rank's answer to `Stop`, which tells whether it was already failing, and how."""
    result = state.result
    known = result.of(new.rank)
    departure = new.report.departure if new.report else None
    if new.exited or departure:
        result = result.without(new.rank, departure)
    stack = known.stack or new.stack
    after_hang_up = bool(new.report and state.hung_up)
    new = new._replace(stopped=known.stopped, stack=stack, after_hang_up=after_hang_up)
    state.result = result.with_ranks(new)
    state.wait = state.wait._replace(ranks=state.wait.ranks - {new.rank})


def _tick_while_stopping(state: State, _: events.Tick) -> None:
    """Ends the stopping or abandoning stage, once no rank is awaited or the time is up."""
    if state.wait.ranks and state.now < state.wait.until:
        return
    if state.stage == "stopping":
        _conclude(state)
    else:
        _interrupt(state, events.Interrupted(gently=False))


def _conclude(state: State) -> None:
    """Kills the ranks that have not answered, decides the phase, and goes on or becomes idle."""
    plan = state.plan
    silent = state.wait.ranks
    stopped = state.result.stopped
    state.actions += (Kill(silent),)
    state.result = result = state.result._replace(absent=state.result.absent | silent)
    # A rank that is stopped breaks its connections.
    state.failed |= stopped
    state.hung_up |= stopped
    state.stage = "idle"
    unmatched = state.examined.unmatched
    # Anything else that has gone wrong would explain an unmatched call.
    is_checked = plan.is_diagnosed and plan.exits != "left to the test" and not state.is_out_of_step
    is_due = result.phase in ("call", "teardown") and not state.unmatched_call
    if unmatched and is_checked and is_due and result.is_clean:
        result = result._replace(finding=unmatched)
        if result.phase == "call":
            # Teardown may yet match the call, so the verdict on this phase waits for it.
            state.unmatched_call = result
            _run(state, "teardown")
            return
    if result.phase == "teardown" and (call := state.unmatched_call):
        if unmatched:
            _record(state, call)
            _record(state, result._replace(finding=None, follows_failure=True))
        else:
            _record(state, call._replace(finding=None))
            _record(state, result)
        return
    if result.phase == "teardown" and result.expired and _is_only_clean_up(state):
        text = f"teardown on {name_ranks(stopped)} was cut short after {result.expired:g} s"
        state.actions += (events.Note(text),)
        result = result._replace(expired=None)
    _go_on(state, _record(state, result))


def _record(state: State, result: PhaseResult) -> Verdict:
    """Decides a phase, and merges its verdict into that of the pytest phase which covers it."""
    verdict = decide(result, state.plan.expected)
    when = reported_in(result.phase)
    if any(isinstance(cause, Finding | Problem) for cause in verdict.causes):
        state.failed = frozenset(range(result.size))
    state.verdicts = {**state.verdicts, when: worst([state.verdicts.get(when), verdict])}
    return verdict


def _go_on(state: State, verdict: Verdict) -> None:
    """Takes the step that follows a decided phase, if that step needs no request from pytest."""
    result = state.result
    examined = state.examined
    plan = state.plan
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
            # If a wait has raised on a group, the ranks replace their groups, as they always do
            # under the isolation "group".
            if keep and not examined.has_spoilt_a_group:
                state.stage = "over"
                state.keeps_ranks = True
                return
        _leave(state, exit=not keep)
    elif result.phase == "leave":
        state.stage = "over"
        state.keeps_ranks &= not (state.is_out_of_step or result.departed)


def _warn(state: State, event: events.Warned) -> None:
    """Adds a warning that has become an error to the verdict that pytest last asked for."""
    when = reported_in(state.asked.phase)
    state.verdicts = {**state.verdicts, when: warned(state.verdicts[when], event.text)}


def _interrupt(state: State, interrupted: events.Interrupted) -> None:
    """Gives up the test. If it can be gentle it lets the ranks tear down, or else kills them."""
    phase = state.result.phase
    if interrupted.gently and state.stage not in ("abandoning", "over") and phase != "start":
        if phase not in ("teardown", "leave"):
            state.actions += (Send(state.present, Stop()),)
        leave = Leave(CLEAN_UP_SECONDS, exit=True, destroy=False)
        state.actions += (Send(state.present, leave),)
        state.stage = "abandoning"
        state.wait = Wait(state.present, state.now + CLEAN_UP_SECONDS)
    else:
        state.actions += (Kill(frozenset(range(state.plan.size))),)
        state.stage = "over"
        state.keeps_ranks = False


def _hear_the_abandoned(state: State, new: RankResult) -> None:
    if new.exited:
        state.wait = state.wait._replace(ranks=state.wait.ranks - {new.rank})


def _may_keep(state: State) -> bool:
    return state.plan.isolation != "process" and not state.is_out_of_step


def _is_only_clean_up(state: State) -> bool:
    """Tells whether the test has failed and was stopped, so that a slow teardown is no news."""
    return state.has_failed and any(one.result.stopped for one in state.verdicts.values())


def _group_seconds(state: State) -> float:
    """Returns the time limit for making or destroying the group."""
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
"""The handler of each event in each stage. `step` handles `Interrupted` itself, in any stage."""
