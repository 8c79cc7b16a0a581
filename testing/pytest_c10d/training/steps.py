"""Merges the ranks' logs into the steps and the calls of a run. Pure."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..protocol.trace import TracedCall
from ..tracing.training.seen import Seen
from . import traffic
from .records import Change, Ending, ParameterUpdate, Piece, RecordedCall, Update

Log = Sequence[Update | TracedCall | Ending | Change]


@dataclass
class Step:
    """One training step: what all ranks' optimizers did, until one updates a parameter again."""

    size: int
    """The number of ranks in the launch."""
    folder: str
    """The folder of the launch's recording."""
    parameters: list[ParameterUpdate] = field(default_factory=list)
    precisions: set[str] = field(default_factory=set)
    obstacles: dict[str, None] = field(default_factory=dict)
    idle: Sequence[int] = ()
    """The ranks that should have taken the step, and did not."""
    has_world: bool = False
    """Whether some rank was in a default group of the launch's size."""
    is_alone: bool = False
    """Whether the launch has several ranks, and they made no distributed call at all."""
    seen: dict[int, Seen] = field(default_factory=dict)
    """For each rank, the samples that its model was given."""
    others: dict[str, list[tuple[int, Piece | None]]] = field(default_factory=dict)
    """The tensors that no optimizer has, by name, with the piece of each rank that has one."""
    base_rates: dict[int, float] = field(default_factory=dict)
    """For each rank, the learning rate that its first optimizer was made with."""
    changes: frozenset[Change] = frozenset()
    """The changes that were made to the program, in the whole launch."""
    is_first: bool = False
    """Whether the step is the first of its launch."""
    ending: "Step | None" = None
    """The state as the program ended, if this is a launch's last step.

    The ending has this step's parameters, each with its final value in `before`.
    """

    def add(self, rank: int, update: Update) -> None:
        """Adds one rank's call of an optimizer to the step."""
        self.parameters += update.parameters
        self.precisions |= update.precisions
        self.obstacles |= dict.fromkeys(update.obstacles)
        self.has_world |= update.world_size == self.size
        self.seen[rank] = self.seen.get(rank, Seen()) + update.seen
        if update.base_rate:
            self.base_rates.setdefault(rank, update.base_rate)
        self.add_others(rank, update.others)

    def add_others(self, rank: int, others: Mapping[str, Piece | None]) -> None:
        for name, piece in others.items():
            self.others.setdefault(name, []).append((rank, piece))


def assemble(logs: Sequence[Log], folder: str) -> tuple[list[Step], list[RecordedCall]]:
    """Returns a run's steps and calls, given the log of each rank in rank order."""
    steps: dict[tuple[int, int], Step] = {}
    calls: list[tuple[tuple[int, int] | None, int, TracedCall]] = []
    for rank, log in enumerate(logs):
        keyed = _with_keys(_with_distinct_names([one for one in log if isinstance(one, Update)]))
        since: list[TracedCall] = []
        for record in log:
            if isinstance(record, TracedCall):
                since.append(record)
            if not isinstance(record, Update):
                continue
            key, update = next(keyed)
            step = steps.setdefault(key, Step(len(logs), folder))
            step.add(rank, update)
            # Gradients may be reduced in fewer bits than they were computed in.
            reduced = (call for call in since if call.reduce_op and call.size not in (1, (1,)))
            step.precisions |= {call.dtype or "" for call in reduced}
            calls += ((key, rank, call) for call in since)
            since.clear()
        calls += ((None, rank, call) for call in since)
    updates = [one for step in steps.values() for one in step.parameters]
    due = {rank for one in updates for rank in (one.rank, *one.replicated_on)}
    changes = frozenset(record for log in logs for record in log if isinstance(record, str))
    for (joins, _), step in steps.items():
        step.changes = changes
        step.is_alone = len(logs) > 1 and not calls
        step.idle = () if joins % 2 else sorted(due - {one.rank for one in step.parameters})
    order = sorted(key for key, step in steps.items() if step.parameters)
    if order:
        steps[order[0]].is_first = True
        steps[order[-1]].ending = _ending_after(steps[order[-1]], logs)
    numbers = {key: number for number, key in enumerate(order, 1)}
    recorded = [
        traffic.record_of(call, rank, key and numbers.get(key)) for key, rank, call in calls
    ]
    return [steps[key] for key in order], recorded


def _ending_after(last: Step, logs: Sequence[Log]) -> Step | None:
    """Returns the state in which the program ended, as a step that follows the last one.

    None means that a rank was stopped, or has ended without Python's exit.
    """
    endings = {rank: one for rank, log in enumerate(logs) for one in log if isinstance(one, Ending)}
    ending = Step(last.size, last.folder)
    for one in last.parameters:
        weights = endings[one.rank].weights if one.rank in endings else {}
        if (piece := weights.get((one.model, one.stage, one.position))) is None:
            return None
        ending.parameters.append(one._replace(before=piece))
    for rank, one_ranks in endings.items():
        ending.add_others(rank, one_ranks.others)
    return ending


def shifted(calls: Sequence[RecordedCall], steps: int) -> list[RecordedCall]:
    """Returns the calls with `steps` added to their step numbers."""
    return [call._replace(step=call.step and call.step + steps) for call in calls]


def _with_keys(updates: Sequence[Update]) -> Iterator[tuple[tuple[int, int], Update]]:
    """Yields each of a rank's updates with a key that is the same for one step on all ranks.

    Ranks take unequal numbers of steps inside a `Join`, so the count starts again wherever a `Join`
    is entered or left.
    """
    for joins, some in itertools.groupby(updates, key=lambda update: update.joins):
        turn = 0
        stepped: set[object] = set()
        for update in some:
            names = {(one.stage, one.names[0]) for one in update.parameters}
            if names & stepped:
                turn += 1
                stepped = set()
            stepped |= names
            yield (joins, turn), update


@dataclass
class _Model:
    """The first and last update in which a rank trained one model, and its parameters' names."""

    first: int
    last: int = 0
    names: set[object] = field(default_factory=set)
    number: int = 0


def _with_distinct_names(updates: Sequence[Update]) -> list[Update]:
    """Returns the updates with a prefix, such as `model2.`, on names that two models share.

    Only models that train side by side get a prefix. A model that replaces another keeps its names.
    """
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
