import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...protocol.rules import Breach, Conduct, Event, Issued, Rule, Waited, Witness
from ...protocol.trace import POINT_TO_POINT, Call, GroupKey
from ...unpatched import Real
from .. import lines
from . import arguments
from .buffers import Flight, Flights, Region, regions

_MOST_BREACHES = 100


class BatchHandle(dist.Work):
    """The one handle that NCCL gives for a batch."""

    def __init__(self, parts: list[Any]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        __tracebackhide__ = True
        # Each only once: gloo would wait for a second message.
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
    length: int
    works: list[Any] = field(default_factory=list)


class Auditor:
    """Holds one test's calls on one rank to the rules. The tracer tells it of each."""

    def __init__(self, rank: int, rules: Collection[Rule]) -> None:
        self._rank, self.rules = rank, rules
        self.flights = Flights()
        self._events: list[Event] = []
        self._breaches: dict[object, Breach] = {}
        self._batches: dict[int, _Batch] = {}
        self._issued: dict[int, Issued] = {}

    def take(self) -> Conduct:
        events, self._events, breaches, self._breaches = self._events, [], self._breaches, {}
        return Conduct(tuple(events), tuple(breaches.values()))

    def on_call(self, call: Call, given: Sequence[Any], work: Any, *, from_cpp: bool) -> Any:
        """The backend has taken the call. Gives the handle that its caller is to get."""
        batch = self._batch_of(call)
        outputs, inputs = arguments.sides(call, self._rank, given)
        strides = arguments.strides_of(call, outputs, inputs)
        issued = self._issued[call.serial] = Issued(call, batch.first if batch else None, strides)
        self._events.append(issued)
        communicator = issued.communicator(self._rank)
        for breach in arguments.breaches(call, self._rank, bool(batch), outputs, inputs):
            self._note(breach)
        flight = Flight(issued, communicator, regions(outputs), regions(inputs))
        others = [other for other in self.flights if other.communicator != communicator]
        self._check(others, call.title, flight.outputs, call.group, writes=True)
        self._check(others, call.title, flight.inputs, call.group, writes=False)
        if from_cpp or call.purpose or work is None:
            # torch waits for its own calls where Python cannot see it.
            self.flights.land(communicator, issued.entry)
        elif "in-flight" in self.rules:
            self.flights.add(flight)
        if batch is None:
            return work
        batch.works.append(work)
        if is_last := len(batch.works) == batch.length:
            del self._batches[Real.thread_id()]
        if "batch-handle" not in self.rules:
            return work
        # torch's loop leaves out each None.
        return BatchHandle(list(filter(None, batch.works))) if is_last else None

    def on_refusal(self) -> None:
        self._batches.pop(Real.thread_id(), None)

    def on_wait(self, call: Call) -> None:
        if issued := self._issued.get(call.serial):
            self._events.append(Waited(issued.entry))
            self.flights.land(issued.communicator(self._rank), issued.entry)

    def on_future(self, call: Call) -> None:
        for flight in self.flights:
            flight.has_future |= flight.issued.call.serial == call.serial

    def complete(self, is_done: Callable[[Flight], bool]) -> None:
        for flight in filter(is_done, self.flights):
            self.flights.land(flight.communicator, flight.issued.entry)

    def on_access(
        self, what: str, tensors: list[torch.Tensor], *, writes: bool, partly: bool = False
    ) -> None:
        self._check(list(self.flights), what, regions(tensors), None, writes=writes, partly=partly)

    def _check(
        self,
        flights: list[Flight],
        what: str,
        touched: list[Region],
        group: GroupKey | None,
        **how: bool,
    ) -> None:
        """`group` is that of the call which touches them, if a call does."""
        for flight in flights:
            if any(flight.is_disturbed_by(region, **how) for region in touched):
                call, verb = flight.issued.call, "writes" if how["writes"] else "reads"
                line = lines.locate(sys._getframe())[1]
                self._note(
                    Breach(
                        "in-flight",
                        f"{what} {verb} a buffer of an async {call.title} that is still in flight",
                        "call wait() on its handle first",
                        (
                            Witness(self._rank, call, call.line, "has not been waited for"),
                            Witness(self._rank, what, line, f"{verb} its buffer"),
                        ),
                        "it is a race",
                        "lazy" if flight.is_done_if_eager or call.group == group else None,
                    )
                )

    def _note(self, breach: Breach) -> None:
        if breach.rule in self.rules and len(self._breaches) < _MOST_BREACHES:
            self._breaches.setdefault((breach.rule, breach.witnesses[0].line), breach)

    def _batch_of(self, call: Call) -> _Batch | None:
        caller = lines.in_c10d("batch_isend_irecv") if call.op in POINT_TO_POINT else None
        if caller is None:
            return None
        fresh = _Batch(call.serial, len(caller.f_locals["p2p_op_list"]))
        return self._batches.setdefault(Real.thread_id(), fresh)
