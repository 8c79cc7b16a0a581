"""The facts of optimizer steps: their samples, their gradients, and the model's mode."""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import training_api
from ...protocol.facts import EarlyStep, EvalMode, NoGradient
from ...protocol.trace import Line, TracedCall
from .. import lines
from ..tracer import Tracer
from ..training import contents, models
from ..training.inputs import Inputs
from ..training.optimizers import Observer, OptimizerStep

_EARLY_STEPS = 12
_MOST_OPTIMIZERS = 100


@dataclass
class _Modes:
    """How one model has been called."""

    was_trained: bool = False
    evaluated_at: Line | None = None
    """Set from an evaluation until the next call in train mode."""
    is_training_in_eval: bool = False


@dataclass
class _Gradients:
    """What the optimizer that steps at one line has not had so far."""

    lacking: set[str]
    trained: int
    loose: set[str] = field(default_factory=set)
    steps: int = 0


class Steps(Observer):
    """Follows the model's calls and the optimizers' steps."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._number = 0
        self._inputs = Inputs()
        self._modes = WeakIdKeyDictionary()
        self._has_told_of_a_mode = False
        self._gradients: dict[tuple[Line, int], _Gradients] = {}
        self._largest_exchange = 0

    def note_call(self, model: Any, arguments: object, is_training: bool) -> None:
        if self._number < _EARLY_STEPS:
            self._inputs.note_call(model, arguments)
        root = training_api.unwrapped(model)
        modes = self._modes.get(root) or self._modes.setdefault(root, _Modes())
        if root.training and is_training:
            modes.was_trained, modes.evaluated_at, modes.is_training_in_eval = True, None, False
        elif is_training:
            modes.is_training_in_eval = modes.evaluated_at is not None
        elif modes.was_trained and not root.training and modes.evaluated_at is None:
            modes.evaluated_at = lines.locate(sys._getframe())[1]

    def note_exchange(self, call: TracedCall) -> None:
        sizes = call.size if isinstance(call.size, tuple) else (call.size or 0,)
        self._largest_exchange = max(self._largest_exchange, sum(sizes))

    def with_gradients(self, step: OptimizerStep) -> None:
        self._number += 1
        if self._number <= _EARLY_STEPS:
            self._write_early(step)
        self._note_gradients(step)
        if not self._has_told_of_a_mode:
            self._note_mode(step)

    def end(self) -> None:
        for (line, _), known in self._gradients.items():
            is_all = len(known.lacking) == known.trained
            # A model's unused part is common, and harmless.
            names = known.lacking if is_all else known.lacking & known.loose
            if names and known.steps > 1:
                self._tracer.writer.append(NoGradient(line, tuple(sorted(names)), is_all))
        self._gradients.clear()

    def _write_early(self, step: OptimizerStep) -> None:
        seen = self._inputs.take()
        rows = "".join(sorted(sample[0] for sample in seen.samples))
        loose = {
            identity.names[0]: contents.digest(contents.bytes_of(parameter))
            for parameter, identity in step.plain_parameters
            # The program may be keeping it equal by hand, in a tensor that holds several.
            if identity.stage is None and self._largest_exchange < max(parameter.numel(), 1)
        }
        peers = self._tracer.in_this_world(step.data_parallel_ranks)
        samples = rows and contents.digest(rows.encode())
        self._tracer.writer.append(EarlyStep(self._number, step.line, peers, samples, loose))

    def _note_gradients(self, step: OptimizerStep) -> None:
        key = (step.line, step.parameters[0][1].model if step.parameters else 0)
        known = self._gradients.get(key)
        if known and not known.lacking:
            return
        lacking = {one.names[0] for parameter, one in step.parameters if parameter.grad is None}
        if known is None and len(self._gradients) < _MOST_OPTIMIZERS:
            loose = {one.names[0] for _, one in step.parameters if one.root is None}
            known = self._gradients[key] = _Gradients(lacking, len(step.parameters), loose)
        if known:
            known.lacking &= lacking
            known.steps += 1

    def _note_mode(self, step: OptimizerStep) -> None:
        for root, modes in list(self._modes.items()):
            is_stepped = modes.is_training_in_eval and any(
                one.root and one.root() is root for _, one in step.parameters
            )
            if is_stepped and (module := models.switched_off_in(root)):
                self._has_told_of_a_mode = True
                self._tracer.writer.append(EvalMode(step.line, modes.evaluated_at, module))
            modes.is_training_in_eval &= not is_stepped
