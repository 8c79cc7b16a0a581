"""The rule `replicas`: compares the digests that ranks write after each optimizer step."""

from collections.abc import Collection

from ..protocol import trace
from ..protocol.rules import ON_FACTS, Rule
from ..protocol.text import alike, name_ranks
from . import tables
from .findings import Drift

_MOST_SHOWN = 5


class ReplicaLog:
    """Compares the ranks' parameters step by step, and keeps the first drift.

    The records of a step are held only until all of its ranks have written theirs.
    """

    def __init__(self, rules: Collection[Rule]) -> None:
        # With the other rules of training, this rule is also on for programs that train nothing.
        # Having nothing to compare is then not worth reporting.
        self._has_compared = "replicas" not in rules or not ON_FACTS.isdisjoint(rules)
        self._is_local_sgd = False
        self.has_lost_records = False
        self._open: dict[object, dict[int, trace.Replicas]] = {}
        self._first: Drift | None = None

    def add(self, rank: int, record: trace.Record) -> None:
        self._is_local_sgd |= isinstance(record, trace.Averaged)
        if isinstance(record, trace.Replicas):
            self._has_compared = True
            key = (record.ranks, record.joins, record.turn, record.began is None)
            self._open.setdefault(key, {})[rank] = record
            if len(self._open[key]) == len(record.ranks):
                self._note(_compare(self._open.pop(key), is_whole=True))

    def take(self, *, is_whole: bool) -> Drift | None:
        """Returns the first drift or None, and forgets the steps so far. Call it as a phase ends.

        `is_whole` says that all ranks have passed the phase. Otherwise some may have stopped early,
        so a step that they lack is no drift.
        """
        for records in self._open.values():
            self._note(_compare(records, is_whole=is_whole and not self.has_lost_records))
        found = self._first
        self._first = None
        self._open = {}
        return None if found and found.is_unsynced and self._is_local_sgd else found

    def unchecked(self) -> list[trace.Unchecked]:
        """Returns a record if the rule was asked for by name, and has had nothing to compare."""
        what = "replicas, since no optimizer has stepped a parameter that DDP or a mesh replicates"
        return [] if self._has_compared else [trace.Unchecked(what, by_the_rules=None)]

    def _note(self, found: Drift | None) -> None:
        if found and not (self._first and _order(self._first) <= _order(found)):
            self._first = found


def _order(found: Drift) -> tuple[int, list[int]]:
    """Returns the key that picks the drift to report, whichever group's records arrived first."""
    return found.step, [min(map(min, ranks)) for ranks in found.alike.values()][:1]


def _compare(records: dict[int, trace.Replicas], *, is_whole: bool) -> Drift | None:
    """Returns the drift in the ranks' records of one step, or None if there is no drift."""
    ordered = sorted(records.items())
    first = ordered[0][1]
    names = dict.fromkeys(name for _, record in ordered for name in record.digests)
    values = {
        name: alike((rank, one.digests[name]) for rank, one in ordered if name in one.digests)
        for name in names
    }
    if first.began is not None:
        values = _promised_by_hand(values, [one.began or {} for _, one in ordered])
    if differing := {name: list(some.values()) for name, some in values.items() if len(some) > 1}:
        return Drift(first.step, first.line, differing, (), first.joins > 1, first.is_unsynced)
    idle = [rank for rank in first.ranks if rank not in records]
    if idle and is_whole and first.began is None and not first.joins % 2:
        return Drift(
            first.step, first.line, {name: [sorted(records), idle] for name in names}, idle
        )
    return None


def _promised_by_hand(
    values: dict[str, dict[str, list[int]]], began: list[dict[str, str]]
) -> dict[str, dict[str, list[int]]]:
    """Returns the values of the parameters that began equal on all ranks.

    If none of them has stayed equal, the program does not mean them to, and the result is empty.
    """
    kept = {name: some for name, some in values.items() if len({b.get(name) for b in began}) == 1}
    return kept if any(len(some) == 1 for some in kept.values()) else {}


def describe(found: Drift) -> tuple[str, str]:
    """Returns the headline of a drift's report, and the detail that goes below it."""
    name, groups = next(iter(found.alike.items()))
    headline = (
        f"replicas have drifted: after step {found.step}, {name} differs between "
        f"ranks {groups[0][0]} and {groups[1][0]} [replicas]."
    )
    rows = [(name, " | ".join(map(name_ranks, some))) for name, some in found.alike.items()]
    causes = (
        "Usual causes: a forward pass through the module inside the wrapper, a step under no_sync, "
        "a gradient that is left out of a reduction by hand, a rate or a clipping norm that "
        "differs by rank, or weights or optimizer state that only one rank has loaded."
    )
    if found.is_after_a_join:
        causes = (
            "Likely cause: inside join(), a rank that has run out of data skips the optimizer's "
            "step. join() then makes the weights equal, but not the state of an optimizer such as "
            "Adam. Give every rank as many batches, as a DistributedSampler does."
        )
    detail = [
        tables.aligned([("parameter", "ranks that agree"), *rows], _MOST_SHOWN),
        f"Step {found.step} is at {tables.source_line(found.line)}",
        f"{name_ranks(found.idle)} never took that step." if found.idle else causes,
    ]
    return headline, "\n\n".join(detail)
