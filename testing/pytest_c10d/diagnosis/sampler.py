"""A thread in each rank that publishes what the rank is doing, even while it is blocked."""

import _thread
import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

import torch

from .. import _torch_private, garbage
from . import hooks, sites
from .arguments import own_timeout
from .records import GroupKey, GroupState, Status
from .ring import Writer
from .tracer import Group, Wait

_INTERVAL = 0.05
_SAMPLES_BEFORE_ASKING_THE_BACKEND = 4
# Housekeeping threads of libraries, which never communicate.
_HARMLESS_MODULES = ("tqdm.", "torch._inductor.compile_worker")


class Sampler:
    def __init__(self, path: str) -> None:
        self.tracer = hooks.install()
        self.tracer.writer = Writer(path)
        self.finished = False
        """The rank is waiting for the controller."""
        self._main = threading.get_ident()
        self._backend_threads: set[threading.Thread] = set()
        self._progress: object = None
        self._still_since = 0.0
        self._still_samples = 0
        # Not a threading.Thread, so that a test which counts those does not see it.
        _thread.start_new_thread(self._run, ())

    @contextlib.contextmanager
    def joining(self, rank: int, size: int) -> Iterator[None]:
        """Threads that start in here are the backend's, and say nothing about the test."""
        self.tracer.place = (rank, size)
        before = set(threading.enumerate())
        yield
        now = set(threading.enumerate())
        self._backend_threads = (self._backend_threads & now) | (now - before)

    def _run(self) -> None:
        for sample in itertools.count(1):
            time.sleep(_INTERVAL)
            # A collection in this thread would run the test's finalizers here, and meanwhile
            # its own gc.collect() would do nothing.
            threshold = garbage.pause()
            self._publish(sample)
            garbage.resume(threshold)

    def _publish(self, sample: int) -> None:
        try:
            status = self._look()
        except Exception:
            # The rank moved under us, which shows that it is not stuck.
            status = Status()
        clocks = {"sample": sample, "clock": time.monotonic(), "cpu": time.process_time()}
        self.tracer.writer.publish(status._replace(**clocks))  # type: ignore[arg-type]

    def _look(self) -> Status:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        frame = frames.pop(self._main)
        finished, wait = self.finished, self.tracer.waits.get(self._main)
        where = wait.since if wait else (id(frame), id(frame.f_code), frame.f_lasti)
        progress = (self.tracer.serial, finished, where)
        if progress != self._progress or self._has_other_threads(frames):
            self._progress, self._still_since, self._still_samples = progress, time.monotonic(), 0
            return Status(site=sites.locate(frame)[1])
        self._still_samples += 1
        status = Status(progress=progress, site=sites.locate(frame)[1])
        if finished:
            status = status._replace(state="finished")
        elif wait:
            status = status._replace(state="waiting", call=wait.call, gives_up_in=_time_left(wait))
        elif sites.is_inside_torch(frame.f_code) and not torch.cuda.is_initialized():
            status = status._replace(state="inside_torch", in_ddp=_is_in_ddp(frame))
        else:
            return status
        groups = self._group_states(wait)
        return status._replace(
            progress=(progress, tuple(state.issued for state in groups.values())),
            groups=groups,
            lists_all_groups=self.tracer.lists_all_groups,
        )

    def _has_other_threads(self, frames: dict[int, FrameType]) -> bool:
        threads = {thread.ident: thread for thread in threading.enumerate()}
        return any(
            threads.get(ident) not in self._backend_threads and not _is_harmless(frame)
            for ident, frame in frames.items()
        )

    def _group_states(self, wait: Wait | None) -> dict[GroupKey, GroupState]:
        unfinished = []
        if not self.finished and self._still_samples >= _SAMPLES_BEFORE_ASKING_THE_BACKEND:
            unfinished = _torch_private.unfinished_collectives()
        waited = time.monotonic() - self._still_since
        return {
            key: _state(
                group, bool(wait and wait.issuing and wait.group is group), unfinished, waited
            )
            for key, group in list(self.tracer.groups.items())
        }


def _state(
    group: Group, issuing: bool, unfinished: list[tuple[str, int, str]], waited: float
) -> GroupState:
    if not group.trusted:
        return GroupState(group.members, None)
    process_group = None if group.destroyed else group.reference()
    if process_group is None:
        return GroupState(group.members, group.issued, group.hidden, group.timeout, group.destroyed)
    # While a call of ours is being issued, what the backend has counted since is that call.
    unseen = 0 if issuing else group.unseen(process_group)
    issued = group.issued + unseen
    oldest = None
    if group.sequence is not None:
        latest = group.sequence + unseen
        own = [entry for entry in unfinished if entry[0] == group.key[1] and entry[1] <= latest]
        if own:
            oldest = (issued - 1 - (latest - own[0][1]), own[0][2].partition(":")[2])
    timeout = _timeout(group)
    left = None if timeout is None else timeout - waited
    return GroupState(group.members, issued, group.hidden + unseen, left, False, oldest)


def _timeout(group: Group) -> float | None:
    process_group = group.reference()
    told = None if process_group is None else _torch_private.group_timeout(process_group)
    return min(filter(None, (told, group.timeout)), default=None)


def _time_left(wait: Wait) -> float | None:
    limits = (own_timeout(wait.arguments), _timeout(wait.group) if wait.group else None)
    limit = min(filter(None, limits), default=None)
    return None if limit is None else limit - (time.monotonic() - wait.since)


def _modules(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


def _is_harmless(frame: FrameType) -> bool:
    return any(module.startswith(_HARMLESS_MODULES) for module in _modules(frame))


def _is_in_ddp(frame: FrameType) -> bool:
    return any(
        module == "torch.nn.parallel.distributed" or module.startswith("torch.autograd")
        for module in _modules(frame)
    )
