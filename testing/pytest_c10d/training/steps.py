"""From each rank's log to the run's steps and calls. Pure."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..protocol.trace import TracedCall
from . import traffic
from .records import ParameterUpdate, RecordedCall, Update

Log = Sequence[Update | TracedCall]


@dataclass
class Step:
    """What all optimizers of all ranks did, up to where one steps a parameter again."""

    size: int
    parameters: list[ParameterUpdate] = field(default_factory=list)
    precisions: set[str] = field(default_factory=set)
    obstacles: dict[str, None] = field(default_factory=dict)
    idle: Sequence[int] = ()
    """Ranks that should have taken it, and did not."""
    is_alone: bool = False
    """The run has several ranks, and they made no call at all."""


def assemble(logs: Sequence[Log]) -> tuple[list[Step], list[RecordedCall]]:
    steps: dict[tuple[int, int], Step] = {}
    calls: list[tuple[tuple[int, int] | None, int, TracedCall]] = []
    for rank, log in enumerate(logs):
        keyed = _with_keys(_with_distinct_names([one for one in log if isinstance(one, Update)]))
        since: list[TracedCall] = []
        for record in log:
            if isinstance(record, TracedCall):
                since.append(record)
                continue
            key, update = next(keyed)
            step = steps.setdefault(key, Step(len(logs)))
            step.parameters += update.parameters
            # Gradients may be reduced in fewer bits than they were computed in.
            reduced = (call for call in since if call.reduce_op and call.size not in (1, (1,)))
            step.precisions |= {*update.precisions, *(call.dtype or "" for call in reduced)}
            step.obstacles |= dict.fromkeys(update.obstacles)
            calls += ((key, rank, call) for call in since)
            since.clear()
        calls += ((None, rank, call) for call in since)
    updates = [one for step in steps.values() for one in step.parameters]
    due = {rank for one in updates for rank in (one.rank, *one.replicated_on)}
    for (joins, _), step in steps.items():
        step.is_alone = len(logs) > 1 and not calls
        step.idle = () if joins % 2 else sorted(due - {one.rank for one in step.parameters})
    order = sorted(key for key, step in steps.items() if step.parameters)
    numbers = {key: number for number, key in enumerate(order, 1)}
    recorded = [
        traffic.record_of(call, rank, key and numbers.get(key)) for key, rank, call in calls
    ]
    return [steps[key] for key in order], recorded


def shifted(calls: Sequence[RecordedCall], steps: int) -> list[RecordedCall]:
    return [call._replace(step=call.step and call.step + steps) for call in calls]


def _with_keys(updates: Sequence[Update]) -> Iterator[tuple[tuple[int, int], Update]]:
    """Ranks take unequal numbers of steps inside a `Join`, so each count starts again after one."""
    for joins, some in itertools.groupby(updates, key=lambda update: update.joins):
        turn, stepped = 0, set[object]()
        for update in some:
            names = {(one.stage, one.names[0]) for one in update.parameters}
            if names & stepped:
                turn, stepped = turn + 1, set()
            stepped |= names
            yield (joins, turn), update


@dataclass
class _Model:
    """When one rank has trained it, counted in updates, and under which names."""

    first: int
    last: int = 0
    names: set[object] = field(default_factory=set)
    number: int = 0


def _with_distinct_names(updates: Sequence[Update]) -> list[Update]:
    """Models that train side by side may share names. One that replaces another keeps them."""
    models: dict[int, _Model] = {}
    for at, update in enumerate(updates):
        for one in update.parameters:
            model = models.setdefault(one.model, _Model(at))
            model.last = at
            model.names.add((one.stage, one.names[0]))
    for model in models.values():
        rivals = (
            one for one in models.values() if one.last >= model.first and one.names & model.names
        )
        taken = {one.number for one in rivals}
        model.number = next(number for number in itertools.count(1) if number not in taken)

    def renamed(one: ParameterUpdate) -> ParameterUpdate:
        number = models[one.model].number
        names = tuple(f"model{number}.{name}" for name in one.names) if number > 1 else one.names
        return one._replace(names=names)

    return [one._replace(parameters=tuple(map(renamed, one.parameters))) for one in updates]
