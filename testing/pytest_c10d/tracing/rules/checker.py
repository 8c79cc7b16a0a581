"""Checks NCCL's rules on one rank's calls, and follows the calls that are in flight."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._compat import frames
from ...protocol.rules import Rule
from ...protocol.trace import POINT_TO_POINT, Record, Site, TracedCall, Violation, Waited
from ...unpatched import Real
from .. import lines
from . import arguments
from .buffers import Flight, Region, regions

_MOST_VIOLATIONS = 100
_WAIT_FIRST = "call wait() on its handle first"


class BatchHandle(dist.Work):
    """A single handle for all transfers of a `batch_isend_irecv`, as NCCL returns."""

    def __init__(self, parts: list[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        __tracebackhide__ = True
        # Each part is waited for only once, since gloo would wait for a second message.
        while self._parts:
            self._parts[0].wait(timeout)
            del self._parts[0]
        return True

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)


@dataclass
class _Batch:
    """A `batch_isend_irecv` that a thread is in the middle of."""

    first: int
    """The serial of the batch's first call."""
    length: int
    works: list[Any] = field(default_factory=list)


class RuleChecker:
    """The checker of the rules that one rank can check alone. The tracer tells it of each call."""

    def __init__(self, rules: Collection[Rule], write: Callable[[Record], None]) -> None:
        self.rules = rules
        self._write = write
        self.flights: dict[int, Flight] = {}
        """The calls in flight, by serial.

        Other threads may change the dict, so loops use a copy.
        """
        self._rank = 0
        self._written: set[object] = set()
        self._batches: dict[int, _Batch] = {}

    def with_queue_entry(self, call: TracedCall, rank: int, given: Sequence[Any]) -> TracedCall:
        """Returns the call with the fields that the replay of all ranks' calls needs.

        The tracer calls this before the backend gets the call.
        """
        self._rank = rank
        entry = call.serial
        caller = lines.in_c10d("batch_isend_irecv") if call.op in POINT_TO_POINT else None
        if caller:
            fresh = _Batch(call.serial, frames.length_of_batch(caller))
            entry = self._batches.setdefault(Real.thread_id(), fresh).first
        strides = arguments.strides_of(call, *arguments.outputs_and_inputs(call, rank, given))
        return call._replace(entry=entry, is_batched=bool(caller), strides=strides)

    def on_call(self, call: TracedCall, given: Sequence[Any], work: Any, *, from_cpp: bool) -> Any:
        """Checks a call that the backend has accepted, and returns the handle for its caller."""
        outputs, inputs = arguments.outputs_and_inputs(call, self._rank, given)
        for violation in arguments.violations(call, self._rank, outputs, inputs):
            self._note(violation)
        flight = Flight(call, call.communicator(self._rank), regions(outputs), regions(inputs))
        others = [it for it in [*self.flights.values()] if it.communicator != flight.communicator]
        self._check(others, call.title, flight.outputs, call.group, writes=True)
        self._check(others, call.title, flight.inputs, call.group, writes=False)
        if from_cpp or call.purpose or work is None:
            # torch waits for its own calls where Python cannot see it.
            self._land(flight)
        elif "in-flight" in self.rules:
            self.flights[call.serial] = flight
        if not call.is_batched:
            return work
        batch = self._batches[Real.thread_id()]
        batch.works.append(work)
        is_last = len(batch.works) == batch.length
        if is_last:
            del self._batches[Real.thread_id()]
        if "batch-handle" not in self.rules:
            return work
        # `batch_isend_irecv` leaves each None out of its result, so only one handle remains.
        return BatchHandle(list(filter(None, batch.works))) if is_last else None

    def forget_violations(self) -> None:
        """Forgets the written violations, so that a later test is told of the same mistake."""
        self._written.clear()

    def on_refusal(self) -> None:
        """Drops this thread's unfinished batch, since the backend has refused a call."""
        self._batches.pop(Real.thread_id(), None)

    def on_wait(self, call: TracedCall) -> None:
        """Records that the rank has waited for a call, which is then no longer in flight."""
        if call.entry is not None:
            self._write(Waited(call.entry))
        if flight := self.flights.get(call.serial):
            self._land(flight)

    def on_future(self, call: TracedCall) -> None:
        """Notes that the program has taken a call's future, through which it may wait."""
        if flight := self.flights.get(call.serial):
            flight.has_future = True

    def complete(self, is_done: Callable[[Flight], bool]) -> None:
        """Marks as complete each call in flight for which `is_done` is true."""
        for flight in filter(is_done, [*self.flights.values()]):
            self._land(flight)

    def on_access(
        self, what: str, tensors: list[torch.Tensor], *, writes: bool, partly: bool = False
    ) -> None:
        """Checks a read or write of tensors against the calls in flight."""
        flights = [*self.flights.values()]
        self._check(flights, what, regions(tensors), None, writes=writes, partly=partly)

    def _land(self, done: Flight) -> None:
        """Marks a call as complete, with all calls ahead of it, since a communicator is a queue."""
        for serial, flight in list(self.flights.items()):
            is_ahead = (flight.call.entry or 0) <= (done.call.entry or 0)
            if is_ahead and flight.call.group == done.call.group:
                flight.is_done_if_eager = True
                if flight.communicator == done.communicator:
                    self.flights.pop(serial, None)

    def _check(
        self, flights: list[Flight], what: str, touched: list[Region], group: object, **how: bool
    ) -> None:
        """Notes a violation for each of `flights` that races with an access to `touched`.

        If the access is itself a call, `group` is the group of that call.
        """
        for flight in flights:
            if any(flight.is_disturbed_by(region, **how) for region in touched):
                call = flight.call
                verb = "writes" if how["writes"] else "reads"
                problem = f"{what} {verb} a buffer of an async {call.title} that is still in flight"
                sites = (
                    Site(self._rank, call, call.line, "has not been waited for"),
                    Site(self._rank, what, lines.locate(sys._getframe())[1], f"{verb} its buffer"),
                )
                found = Violation("in-flight", problem, _WAIT_FIRST, sites, "it is a race")
                is_only_lazy = flight.is_done_if_eager or call.group == group
                self._note(found._replace(only_on="lazy") if is_only_lazy else found)

    def _note(self, violation: Violation) -> None:
        """Writes a violation if its rule is on, once for each rule and line."""
        kind = (violation.rule, violation.sites[0].line)
        is_new = kind not in self._written and len(self._written) < _MOST_VIOLATIONS
        if is_new and violation.rule in self.rules:
            self._written.add(kind)
            self._write(violation)
