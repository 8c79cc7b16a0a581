"""The rules of training, except `replicas`. Each rule is a pure function of all ranks' facts."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from ..protocol import trace
from ..protocol.facts import EarlyStep, EvalMode, Fact, NoGradient, Overwrite, Pass, Saved
from ..protocol.rules import Rule
from ..protocol.text import name_ranks
from . import tables
from .findings import Harm

_F = TypeVar("_F", bound=Fact)
Facts = Sequence[tuple[int, Fact]]
"""Facts with their ranks. Each rank's facts are in the order in which it recorded them."""

_SCORE = re.compile(
    r"(?<![a-z])(acc|top-?\d|val|eval|test|score|f1|auc|perplexity|ppl|bleu|m?iou).*\d(\.\d|%)",
    re.IGNORECASE,
)
_OF_ONE_RANK = re.compile(r"rank|gpu|cuda:|device|process|worker|local|shard", re.IGNORECASE)
_SUMS = {"all_reduce", "reduce"}


class FactLog:
    """Holds the facts of one phase of a test, or of a script."""

    def __init__(self, rules: Collection[Rule]) -> None:
        self._rules = [check for name, check in RULES.items() if name in rules]
        self._facts: list[tuple[int, Fact]] = []

    def add(self, rank: int, record: trace.Record) -> None:
        if isinstance(record, Fact):
            self._facts.append((rank, record))

    def take(self) -> list[Harm]:
        """Returns the first harm that each rule finds, and forgets the facts."""
        facts = sorted(self._facts, key=lambda pair: pair[0])
        self._facts = []
        return [harm for check in self._rules if (harm := next(check(facts), None))]


def describe(harm: Harm) -> tuple[str, str]:
    """Returns the headline of a harm's report, and the detail that goes below it."""
    detail = [f"At {tables.source_line(harm.line)}", f"It costs you: {harm.cost}."]
    return f"{harm.problem} [{harm.rule}].", "\n".join([*detail, f"Fix: {harm.fix}."])


def _grouped(
    facts: Facts, kind: type[_F], key: Callable[[_F], object]
) -> list[dict[int, list[_F]]]:
    """Groups the facts of one kind by their `key`, and returns each group's facts by rank."""
    groups: dict[object, dict[int, list[_F]]] = {}
    for rank, fact in facts:
        if isinstance(fact, kind):
            groups.setdefault(key(fact), {}).setdefault(rank, []).append(fact)
    return list(groups.values())


def _side_by_side(by_rank: dict[int, list[_F]]) -> list[tuple[_F, ...]]:
    """Returns a row of every rank's first fact, a row of their second facts, and so on.

    The rows end when any rank's facts do. There are no rows if only one rank has facts.
    """
    return list(zip(*by_rank.values(), strict=False)) if len(by_rank) > 1 else []


def same_samples(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if ranks train on the same samples, or shuffle their shards differently."""
    for by_rank in _grouped(facts, EarlyStep, lambda step: step.peers):
        rows = [row for row in _side_by_side(by_rank) if row[0].peers and row[0].samples]
        # A benchmark feeds one constant batch at every step, which is no mistake.
        has_data = len({row[0].samples for row in rows}) > 1
        if has_data and all(len({step.samples for step in row}) == 1 for row in rows):
            yield Harm(
                "same-samples",
                f"{name_ranks(by_rank)} train on the same samples at every step",
                f"{len(by_rank)} ranks do the work of one, and the batch is no larger",
                "use a DistributedSampler, split a stream by rank, or add the rank to the seed "
                "that picks the samples",
                rows[0][0].line,
            )
    for passes in _grouped(facts, Pass, lambda one: (one.line, one.shards, one.length)):
        for row in _side_by_side(passes):
            if row[0].shards == len(passes) and len({one.order for one in row}) > 1:
                yield Harm(
                    "same-samples",
                    "the ranks' DistributedSamplers shuffle with different seeds",
                    "their shards overlap, so an epoch repeats some samples and misses others",
                    "give the sampler the same seed and epoch on every rank",
                    row[0].line,
                )


def same_order(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if a shuffled training loader has the same order in every epoch."""
    for by_rank in _grouped(facts, Pass, lambda one: (one.source, one.is_training)):
        for first, *later in by_rank.values():
            is_shuffled = first.is_training and first.order
            if is_shuffled and later and all(one.order == first.order for one in later):
                yield Harm(
                    "same-order",
                    "a shuffled loader has the same order in every epoch",
                    "the model sees the same batches each time, and generalises worse",
                    "call sampler.set_epoch(epoch) before each epoch, and seed only once",
                    first.line,
                )


def own_copies(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if a parameter that nothing keeps equal began equal, and has drifted apart."""
    for by_rank in _grouped(facts, EarlyStep, lambda step: step.line):
        first, *later = _side_by_side(by_rank) or [()]
        if not later:
            continue
        for name in first[0].loose:
            values = [{step.loose.get(name) for step in row} for row in (first, *later)]
            if len(values[0]) == 1 and len(values[-1] - {None}) > 1:
                yield Harm(
                    "own-copies",
                    f"{name} began equal on {name_ranks(by_rank)}, and has drifted apart",
                    "each rank trains a copy of its own on its own samples, and one is saved",
                    "put it inside the module that DDP or FSDP wraps, or all_reduce its gradient",
                    first[0].line,
                )


def no_gradient(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if an optimizer has parameters that get no gradient on any rank."""
    stepping = {rank for rank, fact in facts if isinstance(fact, EarlyStep)}
    for by_rank in _grouped(facts, NoGradient, lambda fact: (fact.line, fact.names)):
        # Under FSDP1 a rank may have no piece of a parameter.
        if by_rank.keys() >= stepping:
            fact = next(iter(by_rank.values()))[0]
            which = (
                "any of its parameters" if fact.is_all else f"{fact.names[0]}, which no model has"
            )
            yield Harm(
                "no-gradient",
                f"an optimizer never gets a gradient for {which}",
                "those weights are not trained",
                "make the optimizer after the model is wrapped, sharded or replaced",
                fact.line,
            )


def eval_mode(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if training goes on while the model is still in eval mode."""
    for fact in (fact for _, fact in facts if isinstance(fact, EvalMode)):
        yield Harm(
            "eval-mode",
            "training goes on in eval mode after the evaluation at "
            + tables.place(fact.evaluated_at),
            f"{fact.module} is switched off from there on",
            "call model.train() after the evaluation",
            fact.line,
        )


def lost_state(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if ranks save different values under one key of a distributed checkpoint."""
    rows = (row for one in _grouped(facts, Saved, lambda it: it.path) for row in _side_by_side(one))
    differing = [
        (key in row[0].exact, key, row[0].line)
        for row in rows
        for key in row[0].values
        if len({one.values[key] for one in row if key in one.values}) > 1
    ]
    for is_exact, key, line in sorted(differing, key=lambda found: not found[0]):
        yield Harm(
            "lost-state",
            f"the ranks give a distributed checkpoint different values under the key {key!r}",
            "it keeps one of them, and on a resume every rank gets that one",
            f"put the rank into the key, as in f'{key.partition('.')[0]}_{{rank}}'",
            line,
            is_certain=is_exact,
        )


def one_file(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if several ranks overwrite the same file."""
    for by_rank in _grouped(facts, Overwrite, lambda fact: fact.path):
        if len(by_rank) > 1:
            fact = next(iter(by_rank.values()))[0]
            yield Harm(
                "one-file",
                f"{name_ranks(by_rank)} overwrite {os.path.basename(fact.path)}",
                "the last one wins, and writes that overlap leave a corrupt file",
                "write it on the global rank 0 alone, or put the rank into its name",
                fact.line,
            )


def shard_score(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if each rank evaluates its own shard, and the ranks exchange no results."""
    found = []
    for row in _sharded_evaluations(facts):
        scores = [
            (is_after, text) for one in row for is_after, text in one.printed if _SCORE.search(text)
        ]
        if any(one.exchanges for one in row) or any(
            _OF_ONE_RANK.search(text) for _, text in scores
        ):
            continue
        # A score is certainly wrong only if it is printed after the pass and before any exchange,
        # as if it were the score of the whole dataset.
        total = next((text for is_after, text in scores if is_after), None)
        if total or scores or row[0].is_last:
            found.append((total, row[0]))
    for total, one in sorted(found, key=lambda pair: not pair[0]):
        yield Harm(
            "shard-score",
            "each rank scores its own shard, and the ranks exchange nothing afterwards",
            f"{f'{total!r}' if total else 'the score'} is of 1/{one.shards} of the samples",
            "all_reduce the sums and the counts, and divide after that",
            one.line,
            is_certain=bool(total),
        )


def padding(facts: Facts) -> Iterator[Harm]:
    """Yields a harm if the samples that a sampler repeats to even out shards are scored twice."""
    for row in _sharded_evaluations(facts):
        first = row[0]
        # Only sums count, since after a gather the program may yet cut the repeats off.
        is_summed = first.exchanges and _SUMS.issuperset(set(first.exchanges) - {"write"})
        totals = map(sum, zip(*(one.summed for one in row), strict=False))
        if (
            first.padding
            and is_summed
            and _SUMS & {*first.exchanges}
            and first.length not in totals
        ):
            yield Harm(
                "padding",
                f"the sampler repeats {first.padding} of {first.length} samples to make the shards "
                "equal, and they are scored twice",
                "the score is a little off, and changes with the number of ranks",
                "leave the repeats out, or shard with range(rank, len(dataset), world_size)",
                first.line,
            )


def _sharded_evaluations(facts: Facts) -> Iterator[tuple[Pass, ...]]:
    """Yields all ranks' records of each evaluation pass in which a rank sees only its shard."""
    for by_rank in _grouped(facts, Pass, lambda one: (one.line, one.length, one.is_training)):
        yield from (
            row for row in _side_by_side(by_rank) if row[0].shards > 1 and not row[0].is_training
        )


RULES: dict[Rule, Callable[[Facts], Iterator[Harm]]] = {
    "same-samples": same_samples,
    "same-order": same_order,
    "own-copies": own_copies,
    "no-gradient": no_gradient,
    "eval-mode": eval_mode,
    "lost-state": lost_state,
    "one-file": one_file,
    "shard-score": shard_score,
    "padding": padding,
}
