"""Records each pass over a sampler: its order, and what became of an evaluation's result."""

import collections
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from ..._compat import training_api
from ...protocol.facts import Pass
from .. import lines
from ..tracer import Tracer

_MOST_PASSES = 40
_MOST_OPEN = 8
_FIRST_INDICES = 32
_FEWEST_TO_TELL_AN_ORDER = 12
"""The fewest samples whose order is recorded, since fewer may fall in the same order by chance."""
_LONGEST_SUM = 16
_MOST_LINES = 20


@dataclass(eq=False)
class _Open:
    """A pass over a sampler that has not been written to the trace yet."""

    fact: Pass
    dataset: int
    calls: int = 0
    """How often a model has been called. The first call tells whether the pass is for training."""
    is_over: bool = False
    exchanges: dict[str, None] = field(default_factory=dict)
    summed: list[float] = field(default_factory=list)
    printed: collections.deque[tuple[int, str]] = field(
        default_factory=lambda: collections.deque(maxlen=_MOST_LINES)
    )
    """The last printed lines, each with the number of model calls that had been made by then."""


class Passes:
    """The recorder of passes over a DistributedSampler or RandomSampler, and their model calls."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._open: list[_Open] = []
        self._written = 0
        self._sources: dict[tuple[int, int], int] = {}
        self._listening = contextlib.ExitStack()
        self._unfinished_line = ""

    @property
    def _evaluations(self) -> list[_Open]:
        return [one for one in self._open if one.calls and not one.fact.is_training]

    def follow(self, sampler: Any, indices: Iterator[int], frame: FrameType) -> Iterator[int]:
        """Opens a pass over a sampler, and returns an iterator over the same indices."""
        if self._written >= _MOST_PASSES:
            return indices
        is_sharded = isinstance(sampler, torch.utils.data.DistributedSampler)
        dataset = sampler.dataset if is_sharded else sampler.data_source
        fact = Pass(lines.locate(frame)[1], 0, False, "", 1, len(dataset), 0)
        if is_sharded:
            order = str(sampler.seed + sampler.epoch) if sampler.shuffle else ""
            padding = max(sampler.total_size - len(dataset), 0)
            fact = fact._replace(order=order, shards=sampler.num_replicas, padding=padding)
        self._write([one for one in self._open if one.is_over and one.fact.is_training])
        # A pass over this dataset with no model call was only peeked at, and is dropped. Other
        # passes stay open, since they may belong to a loader that runs beside this one.
        self._open = [one for one in self._open if one.calls or one.dataset != id(dataset)]
        opened = _Open(fact, id(dataset))
        self._open = [*self._open[-_MOST_OPEN:], opened]
        return _noting(opened, indices, has_order=is_sharded)

    def note_call(self, model: torch.nn.Module, is_training: bool) -> None:
        """Counts a model's call towards the open passes. A training call ends all evaluations."""
        if is_training and self._evaluations:
            self._write(self._evaluations)
        for one in self._open:
            if not one.calls:
                source = self._sources.setdefault((one.dataset, id(model)), len(self._sources))
                one.fact = one.fact._replace(source=source, is_training=is_training)
                if not is_training and len(self._evaluations) == 0:
                    self._listen()
            if one.fact.is_training == is_training:
                one.calls += 1

    def note_exchange(self, operation: str) -> None:
        """Notes, in each open evaluation, that the program has communicated or written a file."""
        for one in self._evaluations:
            one.exchanges[operation] = None

    def note_sum(self, tensors: Any) -> None:
        """Notes the values of a small reduced tensor, in each open evaluation with padding."""
        tensor = tensors[0] if isinstance(tensors, list) else tensors
        for one in self._evaluations:
            if one.fact.padding and tensor.numel() <= _LONGEST_SUM and not tensor.is_complex():
                with training_api.unobserved():
                    one.summed = [*one.summed, *tensor.flatten().tolist()][-64:]

    def end(self) -> None:
        """Closes all open passes, and writes those that were completed."""
        self._write(list(self._open), is_last=True)

    def _write(self, done: list[_Open], *, is_last: bool = False) -> None:
        for one in done:
            self._open.remove(one)
            if one.is_over and one.calls > one.fact.is_training:
                self._written += 1
                fact = one.fact._replace(
                    exchanges=tuple(one.exchanges),
                    summed=tuple(one.summed),
                    printed=tuple((calls == one.calls, text) for calls, text in one.printed),
                    is_last=is_last,
                )
                self._tracer.writer.append(fact)
        if not self._evaluations:
            self._listening.close()

    def _listen(self) -> None:
        """Keeps what is printed, from an evaluation's first call until training goes on."""
        for stream in {sys.stdout, sys.stderr}:
            if hasattr(stream, "__dict__") and "write" not in vars(stream):
                vars(stream)["write"] = self._hearing(stream.write)
                self._listening.callback(vars(stream).pop, "write", None)

    def _hearing(self, write: Any) -> Any:
        def write_and_keep(text: str) -> Any:
            result = write(text)
            *whole, rest = (self._unfinished_line + text).split("\n")
            self._unfinished_line = rest[-200:]
            for one in self._evaluations:
                one.printed.extend((one.calls, line[-200:].strip()) for line in whole)
            return result

        return write_and_keep


def _noting(opened: _Open, indices: Iterator[int], *, has_order: bool) -> Iterator[int]:
    """Yields the indices, and notes in `opened` when they run out.

    Unless the pass `has_order` already, its first indices are recorded as its order.
    """
    first: list[int] = []
    for index in indices:
        if len(first) < _FIRST_INDICES:
            first.append(index)
        yield index
    opened.is_over = True
    if not has_order and len(set(first)) >= _FEWEST_TO_TELL_AN_ORDER:
        opened.fact = opened.fact._replace(order=str(first))
