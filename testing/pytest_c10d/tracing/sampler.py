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

if TYPE_CHECKING:
    from .facts.collector import Collector
    from .training.replicas import ReplicaDigests
from .rules.checker import RuleChecker

_SAMPLES_BEFORE_ASKING_THE_BACKEND = 4
_SAMPLES_FOR_A_HANDOVER = 10
"""A worker that has just been given work looks idle until it gets its turn."""
_MOST_THREADS_TOLD = 3
_SAMPLES_IN_A_SECOND = 20
# Bound now, since tests mock them.
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized
_has_default_group = dist.is_initialized


class Sampler:
    """A thread in each rank that publishes what the rank is doing, even while it is blocked."""

    def __init__(self, path: str) -> None:
        self.tracer = hooks.install()
        self.tracer.writer, self.tracer.main = Writer(path), Real.thread_id()
        self.each_second: Callable[[], object] | None = None
        self.finished = False
        """The rank is waiting for the controller, or for its pool's next task."""
        self._backend_threads: set[threading.Thread] = set()
        self._digests: ReplicaDigests | None = None
        self._facts: Collector | None = None
        self._progress: object = None
        self._still_since = 0.0
        self._samples = self._still_samples = 0
        Real.start_thread(gc_pause.repeat_unnoticed, (self._publish,))

    @contextlib.contextmanager
    def joining(self, rank: int, size: int, rules: Collection[Rule]) -> Iterator[None]:
        """Around making the group. Threads that start meanwhile are the backend's."""
        self.tracer.place = (rank, size)
        self.apply_rules(rules)
        if not _has_default_group():
            self.tracer.forget_groups()
        before = set(Real.threads())
        yield
        now = set(Real.threads())
        self._backend_threads = (self._backend_threads & now) | (now - before)

    def begin_trace(self, path: str) -> None:
        """Ends the present trace, and goes on in a new file."""
        with gc_pause.turn:
            self._sign_off()
            self.tracer.writer.keep_all(False)
            self.tracer.writer, self.tracer.main = Writer(path), Real.thread_id()
            # A fork has those of its parent.
            self.tracer.waits.clear()

    def apply_rules(self, rules: Collection[Rule]) -> None:
        of_nccl = NCCL_RULES.intersection(rules)
        self.tracer.checker = RuleChecker(of_nccl, self.tracer.writer.append) if of_nccl else None
        # The whole set of training is on for runs of any length, whose trace must not grow.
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
        """Around each of the test's phases."""
        return accesses.watched(self.tracer)

    def end_phase(self) -> None:
        """Writes the state of each group, by which calls that no peer has matched are found."""
        if self._facts:
            self._facts.end_phase()
        groups = self._group_states(None, [])
        if any(state.hidden for state in groups.values()):
            groups = self._group_states(None, torch_api.unfinished_collectives())
        self.tracer.writer.append(GroupStates(groups))

    def end(self) -> None:
        """Stops sampling, since a thread inside torch would abort the interpreter's exit."""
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
        self._samples += 1
        if self.each_second and self._samples % _SAMPLES_IN_A_SECOND == 0:
            self.each_second()
        try:
            status = self._look()
        except Exception:
            # The rank moved under us, which shows that it is not stuck.
            status = Status()
        clocks = {"sample": self._samples, "clock": Real.monotonic(), "cpu": Real.process_time()}
        self.tracer.writer.publish(status._replace(rank=self._rank, **clocks))  # type: ignore[arg-type]

    def _look(self) -> Status:
        frames = sys._current_frames()
        del frames[Real.thread_id()]
        frame = frames.pop(self.tracer.main)
        finished, waits = self.finished, dict(self.tracer.waits)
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
            self._progress, self._still_since, self._still_samples = progress, Real.monotonic(), 0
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
        """The names of those that might make a call, and whether any waits to be given work."""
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
        return {
            key: _state(
                group, bool(wait and wait.issuing and wait.group is group), unfinished, waited
            )._replace(gave_up=group.gave_up, destroyed=group.destroyed)
            for key, group in list(self.tracer.groups.items())
        }


def _with_block(
    status: Status, frame: FrameType, wait: Wait | None, of_others: list[Wait | None]
) -> Status:
    status = status._replace(has_help=None in of_others)
    if wait is None and frame.f_globals.get("__name__") == "threading":
        # It may be joining a thread that waits. Only if all do is that certain.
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
    if not group.trusted:
        return GroupState(group.members, None)
    process_group = None if group.destroyed else group.reference()
    if process_group is None:
        return GroupState(group.members, group.issued, group.hidden, group.timeout)
    # While a call of ours is being issued, what the backend has counted since is that call.
    unseen = 0 if issuing else group.unseen(process_group)
    issued = group.issued + unseen
    oldest = None
    if group.sequence is not None:
        latest = group.sequence + unseen
        own = [entry for entry in unfinished if entry[0] == group.key[1] and entry[1] <= latest]
        if own:
            oldest = (issued - 1 - (latest - own[0][1]), own[0][2].partition(":")[2])
    timeout = group.present_timeout()
    left = None if timeout is None else timeout - waited
    return GroupState(group.members, issued, group.hidden + unseen, left, False, oldest)


def _time_left(wait: Wait) -> float | None:
    limit = wait.limit()
    return None if limit is None else limit - (Real.monotonic() - wait.since)
