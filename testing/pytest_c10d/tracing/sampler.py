"""Publishes what a rank is doing, from a thread of its own, even while the rank is blocked.

The records of a trace say which calls a rank has made. They do not say whether the rank is now
stuck in one or is busy computing, and a blocked thread cannot report on itself. So the sampler's
thread looks at the rank 20 times a second, and overwrites the `Status` at the head of the trace
file. The diagnosis reads the statuses of all ranks to find a deadlock.

Each sample takes these steps:

1. It measures the *progress* of the main thread: the serial of the last call, whether the phase is
   finished, and either the start of the present wait or the present bytecode instruction.
2. It looks for other threads that might yet make a call. The backend's threads, housekeeping
   threads and idle pool workers do not count (see `threads`).
3. If the progress has not changed since the last sample, it notes what blocks the main thread.
4. If, in addition, no other thread might make a call, the rank *stands still*. Only then can the
   state be anything but "running", and such a status also has the state of each group.

    running         The rank has moved, might move, or stands still outside torch.
    waiting         The main thread is inside a traced call or wait.
    inside_torch    The main thread is in C++ of torch that may be waiting for a peer.
    finished        The rank is waiting for the controller, or for its pool's next task.

For example, a rank that enters a barrier which no peer joins is sampled like this:

    sample 1        running, since the progress has changed
    samples 2-4     waiting, with the barrier and the number of calls on each group
    from sample 5   the same, with the oldest unfinished collective from torch's Flight Recorder

These invariants hold:

- A doubt is reported as "running", since a wrong "waiting" could fail a correct test. The sampler
  reads the tracer without a lock, and a sample that raises is published as "running" too. A rank
  with an idle pool worker must stand still for longer, in case the worker was just given work.
- A test does not notice the sampler. The sampler uses functions that were bound before a test
  could mock them, and the garbage collector never runs in its thread (see `gc_pause`).
- Each sample holds the lock `gc_pause.turn`. Another thread takes that lock to keep samples out
  while it changes the trace file, or to stop sampling for good.

`Sampler` is also the rank's handle on tracing as a whole: it installs the tracer, opens the trace
file, and turns the rules on and off.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from .. import gc_pause
from .._compat import torch_api
from ..protocol.rules import NCCL_RULES, ON_FACTS, REPLICAS, Rule
from ..protocol.trace import ANY_SOURCE, STORE, GroupKey, GroupState, GroupStates, Status
from ..unpatched import Real
from . import accesses, hooks, lines, threads
from .accounts import Group, Wait
from .ring import Writer
from .rules.checker import RuleChecker

if TYPE_CHECKING:
    from .facts.collector import Collector
    from .training.replicas import ReplicaDigests

_SAMPLES_BEFORE_ASKING_THE_BACKEND = 4
_SAMPLES_FOR_A_HANDOVER = 10
"""How many samples a rank with an idle pool worker must stand still before that is reported.

A worker that has just been given work looks idle until it is scheduled.
"""
_MOST_THREADS_TOLD = 3
_SAMPLES_IN_A_SECOND = 20
# These two functions are bound at import, since tests mock them.
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized
_has_default_group = dist.is_initialized


class Sampler:
    """The owner of a rank's trace, and of the thread that publishes the rank's status."""

    def __init__(self, path: str) -> None:
        self.tracer = hooks.install()
        self.tracer.writer = Writer(path)
        self.tracer.main = Real.thread_id()
        self.each_second: Callable[[], object] | None = None
        self.finished = False
        """Whether the rank is waiting for the controller, or for its pool's next task."""
        self._backend_threads: set[threading.Thread] = set()
        self._digests: ReplicaDigests | None = None
        self._facts: Collector | None = None
        self._progress: object = None
        self._still_since = 0.0
        self._samples = 0
        self._still_samples = 0
        Real.start_thread(gc_pause.repeat_unnoticed, (self._publish,))

    @contextlib.contextmanager
    def joining(self, rank: int, size: int, rules: Collection[Rule]) -> Iterator[None]:
        """Sets the rank and the rules, around the making of the default group.

        Threads that start inside the block are taken to be the backend's.
        """
        self.tracer.place = (rank, size)
        self.apply_rules(rules)
        if not _has_default_group():
            self.tracer.forget_groups()
        before = set(Real.threads())
        yield
        now = set(Real.threads())
        self._backend_threads = (self._backend_threads & now) | (now - before)

    def begin_trace(self, path: str) -> None:
        """Ends the present trace, and starts a new trace in the file at `path`."""
        with gc_pause.turn:
            self._sign_off()
            self.tracer.writer.keep_all(False)
            self.tracer.writer = Writer(path)
            self.tracer.main = Real.thread_id()
            # A forked process has inherited the waits of its parent.
            self.tracer.waits.clear()

    def apply_rules(self, rules: Collection[Rule]) -> None:
        """Turns on the checks and records that `rules` need, in place of the last test's."""
        of_nccl = NCCL_RULES.intersection(rules)
        self.tracer.checker = RuleChecker(of_nccl, self.tracer.writer.append) if of_nccl else None
        # The full set of training rules is used on runs of any length, whose trace must not grow.
        # So every record is kept only for NCCL's rules, or for `replicas` on its own.
        self.tracer.writer.keep_all(bool(of_nccl) or set(rules) == REPLICAS)
        self.tracer.unchecked.clear()
        if of_nccl:
            hooks.install_for_the_rules()
        if self._digests or "replicas" in rules:
            self._follow_replicas("replicas" in rules)
        if self._facts:
            self._facts.close()
            self._facts = None
        if not ON_FACTS.isdisjoint(rules):
            from .facts.collector import Collector

            self._facts = Collector(self.tracer)

    def _follow_replicas(self, is_on: bool) -> None:
        from .training import optimizers, replicas

        if self._digests:
            self.tracer.listeners.remove(self._digests)
        self._digests = replicas.ReplicaDigests(self.tracer) if is_on else None
        if self._digests:
            self.tracer.listeners.append(self._digests)
        optimizers.install().observe("replicas", self._digests)

    def watching_accesses(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which tensor accesses are checked, to put around each test phase."""
        return accesses.watched(self.tracer)

    def end_phase(self) -> None:
        """Writes each group's state, from which the diagnosis finds calls that no peer matched."""
        if self._facts:
            self._facts.end_phase()
        groups = self._group_states(None, [])
        if any(state.hidden for state in groups.values()):
            groups = self._group_states(None, torch_api.unfinished_collectives())
        self.tracer.writer.append(GroupStates(groups))

    def end(self) -> None:
        """Stops sampling for good, and publishes the rank's last status.

        If the sampler's thread were inside torch as the interpreter exits, the process would abort.
        """
        gc_pause.turn.acquire()
        self._sign_off()

    def _sign_off(self) -> None:
        self.end_phase()
        groups = self._group_states(None, [])
        self.tracer.writer.publish(Status("finished", groups=groups, rank=self._rank))

    @property
    def _rank(self) -> int | None:
        return self.tracer.place[0] if self.tracer.place[1] else None

    def _publish(self) -> None:
        """Takes one sample, and writes it as the rank's status."""
        self._samples += 1
        if self.each_second and self._samples % _SAMPLES_IN_A_SECOND == 0:
            self.each_second()
        try:
            status = self._look()
        except Exception:
            # The rank's state changed while it was being read, so the rank is not stuck.
            status = Status()
        clocks = {"sample": self._samples, "clock": Real.monotonic(), "cpu": Real.process_time()}
        self.tracer.writer.publish(status._replace(rank=self._rank, **clocks))  # type: ignore[arg-type]

    def _look(self) -> Status:
        """Returns the rank's present status, by the steps in this module's docstring."""
        frames = sys._current_frames()
        del frames[Real.thread_id()]
        frame = frames.pop(self.tracer.main)
        finished = self.finished
        waits = dict(self.tracer.waits)
        wait = waits.get(self.tracer.main)
        where = wait.since if wait else (id(frame), id(frame.f_code), frame.f_lasti)
        progress = (self.tracer.serial, finished, where)
        others, has_idle_workers = self._other_threads(frames)
        told = list(others.items())[:_MOST_THREADS_TOLD]
        status = Status(
            progress=progress,
            line=lines.locate(frame)[1],
            has_finished=finished,
            taken=self.tracer.taken,
            threads=tuple((name, lines.locate(frames[ident])[1]) for ident, name in told),
        )
        has_moved = progress != self._progress
        if not (has_moved or finished):
            status = _with_block(status, frame, wait, [waits.get(thread) for thread in others])
        if has_moved or others:
            self._progress = progress
            self._still_since = Real.monotonic()
            self._still_samples = 0
            return status
        self._still_samples += 1
        if has_idle_workers and self._still_samples < _SAMPLES_FOR_A_HANDOVER:
            return status
        if finished:
            status = status._replace(state="finished")
        elif wait:
            status = status._replace(state="waiting")
        elif status.blocked_in == "torch":
            status = status._replace(state="inside_torch")
        else:
            return status
        asks = not finished and self._still_samples >= _SAMPLES_BEFORE_ASKING_THE_BACKEND
        groups = self._group_states(wait, torch_api.unfinished_collectives() if asks else [])
        return status._replace(
            progress=(progress, tuple(state.issued for state in groups.values())),
            groups=groups,
            lists_all_groups=self.tracer.lists_all_groups,
        )

    def _other_threads(self, frames: dict[int, FrameType]) -> tuple[dict[int, str], bool]:
        """Returns the names of the threads that might make a call, and whether a worker is idle."""
        known = {thread.ident: thread for thread in Real.threads()}
        roles = {
            ident: threads.role_of(frame)
            for ident, frame in frames.items()
            if known.get(ident) not in self._backend_threads
        }
        busy = (ident for ident, role in roles.items() if role == "busy")
        names = {ident: str(getattr(known.get(ident), "name", "unnamed")) for ident in busy}
        return names, "idle" in roles.values()

    def _group_states(
        self, wait: Wait | None, unfinished: list[tuple[str, int, str]]
    ) -> dict[GroupKey, GroupState]:
        waited = Real.monotonic() - self._still_since
        states = {}
        for key, group in list(self.tracer.groups.items()):
            is_issuing = bool(wait and wait.issuing and wait.group is group)
            state = _state(group, is_issuing, unfinished, waited)
            states[key] = state._replace(gave_up=group.gave_up, destroyed=group.destroyed)
        return states


def _with_block(
    status: Status, frame: FrameType, wait: Wait | None, of_others: list[Wait | None]
) -> Status:
    """Returns `status` with what blocks the main thread, whose innermost frame is `frame`.

    `of_others` has the wait of each other busy thread, or None for a thread that is not waiting.
    """
    status = status._replace(has_help=None in of_others)
    if wait is None and frame.f_globals.get("__name__") == "threading":
        # The main thread may be joining a thread that waits in a call. That is certain only if
        # every other thread waits in one.
        wait = next(filter(None, of_others), None)
        if status.has_help:
            return status._replace(blocked_in="call" if wait else None)
    if wait:
        call = wait.call
        peers = wait.group.members if wait.group else ()
        return status._replace(
            blocked_in="store" if call.op == STORE else "call",
            call=call,
            peers=peers if call.peer is None or call.peer == ANY_SOURCE else (call.peer,),
            gives_up_in=_time_left(wait),
            is_issuing=wait.issuing,
            is_blocking=wait.is_blocking,
        )
    if _uses_cuda():
        return status._replace(blocked_in="device")
    return status._replace(blocked_in="torch" if lines.may_wait_for_a_peer(frame) else None)


def _state(
    group: Group, issuing: bool, unfinished: list[tuple[str, int, str]], waited: float
) -> GroupState:
    """Returns a group's state, including the calls that only the backend has counted so far."""
    if not group.trusted:
        return GroupState(group.members, None)
    process_group = None if group.destroyed else group.reference()
    if process_group is None:
        return GroupState(group.members, group.issued, group.hidden, group.timeout)
    # While a traced call is being issued, any rise in the backend's count is that call itself.
    unseen = 0 if issuing else group.unseen(process_group)
    issued = group.issued + unseen
    oldest = None
    if group.sequence is not None:
        latest = group.sequence + unseen
        own = [entry for entry in unfinished if entry[0] == group.key[1] and entry[1] <= latest]
        if own:
            _, sequence, operation = own[0]
            position = issued - 1 - (latest - sequence)
            oldest = (position, operation.partition(":")[2])
    timeout = group.present_timeout()
    left = None if timeout is None else timeout - waited
    return GroupState(group.members, issued, group.hidden + unseen, left, False, oldest)


def _time_left(wait: Wait) -> float | None:
    """Returns the seconds until a wait times out, or None if it has no known timeout."""
    limit = wait.limit()
    return None if limit is None else limit - (Real.monotonic() - wait.since)
