"""Records facts about optimizer steps: their samples, their gradients, and the model's mode."""

import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import training_api
from ...protocol.facts import EarlyStep, EvalMode, NoGradient
from ...protocol.trace import Line, TracedCall
from .. import lines
from ..tracer import Tracer
from ..training import contents, models
from ..training.inputs import Inputs
from ..training.optimizers import Observer, OptimizerStep

if TYPE_CHECKING:
    from torch.nn import Module

_EARLY_STEPS = 12
_MOST_OPTIMIZERS = 100


@dataclass
class _Modes:
    """The modes, train or eval, in which one model has been called."""

    was_trained: bool = False
    evaluated_at: Line | None = None
    """The line of an evaluation, which is kept until the next training call in train mode."""
    is_training_in_eval: bool = False


@dataclass
class _Gradients:
    """The parameters that have had no gradient so far, of the optimizer that steps at one line."""

    lacking: set[str]
    """The names of the parameters that have had no gradient in any step."""
    trained: int
    """How many parameters the optimizer trains."""
    loose: set[str] = field(default_factory=set)
    steps: int = 0


class Steps(Observer):
    """The recorder of facts about the models' calls and the optimizers' steps."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._number = 0
        self._inputs = Inputs()
        self._modes = WeakIdKeyDictionary()
        self._has_told_of_a_mode = False
        self._gradients: dict[tuple[Line, int], _Gradients] = {}
        self._largest_exchange = 0

    def note_call(self, model: "Module", arguments: object, is_training: bool) -> None:
        """Notes the inputs of a model's call, and the mode that the model is in."""
        if self._number < _EARLY_STEPS:
            self._inputs.note_call(model, arguments)
        root = training_api.unwrapped(model)
        modes = self._modes.get(root) or self._modes.setdefault(root, _Modes())
        if root.training and is_training:
            modes.was_trained = True
            modes.evaluated_at = None
            modes.is_training_in_eval = False
        elif is_training:
            modes.is_training_in_eval = modes.evaluated_at is not None
        elif modes.was_trained and not root.training and modes.evaluated_at is None:
            modes.evaluated_at = lines.locate(sys._getframe())[1]

    def note_exchange(self, call: TracedCall) -> None:
        """Keeps the number of elements of the largest call that the program itself has made."""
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
        """Records the parameters that have had no gradient in any step, and starts afresh."""
        for (line, _), known in self._gradients.items():
            is_all = len(known.lacking) == known.trained
            # An unused part of a model is common and harmless. So unless all parameters lack a
            # gradient, only those that belong to no model are reported.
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
            # The program may be syncing the parameter by hand, packed into a larger tensor.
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
        """Records a step of a model that has stayed in eval mode since an evaluation."""
        for root, modes in list(self._modes.items()):
            is_stepped = modes.is_training_in_eval and any(
                one.root and one.root() is root for _, one in step.parameters
            )
            if is_stepped and (module := models.switched_off_in(root)):
                self._has_told_of_a_mode = True
                self._tracer.writer.append(EvalMode(step.line, modes.evaluated_at, module))
            modes.is_training_in_eval &= not is_stepped
