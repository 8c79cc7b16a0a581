"""Gathers the ranks' records as they arrive, and checks them against NCCL's rules."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence

from ...protocol import trace
from ...protocol.reports import Failure
from ...protocol.rules import NCCL_RULES, Rule
from ...protocol.trace import Communicator, GroupKey, Site, TracedCall, Violation, Waited
from . import order, queues

_STRETCH = 2000
"""How many records are held before those that have been matched are replayed and dropped."""
_TOO_FEW_HANDLES = re.compile(r"IndexError: (list index|pop from)|ValueError: not enough values")


class Replay:
    """Checks traces against NCCL's rules.

    A long trace is replayed in stretches, which are then dropped, so memory stays bounded.
    """

    def __init__(self, rules: Collection[Rule], size: int) -> None:
        self._rules = rules = NCCL_RULES.intersection(rules)
        self._held: list[list[TracedCall | Waited]] = [[] for _ in range(size if rules else 0)]
        self._room = _STRETCH
        self.has_news = False
        """Whether calls or waits have been added since the last `run`."""
        self._seen_by_ranks: list[Violation] = []
        self._listed: set[GroupKey] = set()
        self._doubtful: set[GroupKey | None] = {None}
        """The groups on which some call has not been seen, or cannot be paired."""
        self._made: set[Communicator] = set()
        self._found: dict[object, order.Found] = {}
        """The first violation of each kind in the stretches that have been dropped."""

    def add(self, rank: int, record: trace.Record) -> None:
        """Takes in a rank's next record, and drops a stretch once enough records are held."""
        if not self._rules:
            return
        if isinstance(record, Violation):
            self._seen_by_ranks.append(record)
        elif isinstance(record, trace.GroupStates):
            self._listed.update(record.groups)
            states = record.groups.items()
            self._doubtful.update(k for k, s in states if s.issued is None or s.gave_up or s.hidden)
        elif isinstance(record, trace.Refusal):
            self._held[rank] = [
                one for one in self._held[rank] if getattr(one, "serial", None) != record.serial
            ]
        elif isinstance(record, (TracedCall, Waited)) and record.entry is not None:
            if isinstance(record, TracedCall) and (
                record.hidden or record.peer == trace.ANY_SOURCE
            ):
                self._doubtful.add(record.group)
            self._held[rank].append(record)
            self.has_news = True
            self._room -= 1
            if not self._room:
                self._drop_a_stretch()

    def take(self, ranks: Collection[int]) -> list[Violation]:
        """Returns the violations that these ranks have found by themselves since the last `take`.

        Those of the other ranks are dropped.
        """
        seen = self._seen_by_ranks
        self._seen_by_ranks = []
        own = (violation for violation in seen if violation.sites[0].rank in ranks)
        return sorted(own, key=lambda violation: violation.sites[0].rank)

    def run(self) -> list[Violation]:
        """Replays the calls on NCCL's queues, and returns the violations.

        Call it only once every call is matched. Otherwise the order of the calls would be blamed
        for an unmatched call.
        """
        self.has_news = False
        followed = self._listed - self._doubtful
        traces = self._without(lambda call: call.group not in followed)
        earlier = [one for one in self._found.values() if _groups(one[1]) <= followed]
        return order.most_certain([*earlier, *order.replay(traces, self._rules, self._made)])

    def unchecked(self) -> list[trace.Unchecked]:
        """Returns a record of what the rules have had to leave out, if there is anything."""
        what = "the order on a group that has an error, a call from C++, or a receive from any rank"
        return [trace.Unchecked(what, by_the_rules=True)] if self._doubtful - {None} else []

    def missing_handles(self, rank: int, failures: Sequence[Failure]) -> Iterator[Violation]:
        """Yields a violation if a rank has failed by expecting a handle per part of a batch."""
        held = self._held[rank] if "batch-handle" in self._rules and failures else []
        call = next((one for one in reversed(held) if isinstance(one, TracedCall)), None)
        for failure in failures:
            if call and call.entry != call.serial and _TOO_FEW_HANDLES.match(failure.message):
                place = (failure.path, failure.lineno, "")
                yield Violation(
                    "batch-handle",
                    "batch_isend_irecv returns one handle for the whole batch",
                    "wait() for each handle that it returns, however many those are",
                    (Site(rank, call, call.line), Site(rank, failure.exception, place)),
                )

    def _without(self, is_left_out: Callable[[TracedCall], bool]) -> list[queues.Trace]:
        return [
            [one for one in held if isinstance(one, Waited) or not is_left_out(one)]
            for held in self._held
        ]

    def _drop_a_stretch(self) -> None:
        """Replays and drops the entries that later calls cannot affect. It keeps any violations."""
        traces = self._without(lambda call: call.group in self._doubtful)
        entries = queues.entries_of(traces, "lazy", self._made)
        unfinished = queues.unfinished(entries)
        later = {(entry.rank, entry.calls[0].entry) for entry in unfinished}
        stretch = [[it for it in one if (n, it.entry) not in later] for n, one in enumerate(traces)]
        self._held = [[it for it in one if (n, it.entry) in later] for n, one in enumerate(traces)]
        for model, violation in order.replay(stretch, self._rules, self._made):
            kind = (model, violation.rule, violation.only_if, _groups(violation))
            self._found.setdefault(kind, (model, violation))
        self._made |= {entry.communicator for entry in entries if entry not in unfinished}
        self._room = max(_STRETCH, sum(map(len, self._held)))


def _groups(violation: Violation) -> frozenset[GroupKey | None]:
    return frozenset(site.what.group for site in violation.sites if not isinstance(site.what, str))
