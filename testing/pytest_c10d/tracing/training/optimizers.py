"""Tells observers of each step of any optimizer, through torch's global hooks."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim import optimizer as hooks

from ..._compat import patches, torch_api, training_api
from ...protocol.trace import Line
from ...unpatched import Real
from .. import lines
from .models import Identity, Models


@dataclass
class OptimizerStep:
    """One call of an optimizer's `step`, including the steps of inner optimizers, as in ZeRO."""

    parameters: list[tuple[torch.Tensor, Identity]]
    line: Line
    joins: int
    """How often a `Join` has been entered or left. The count is odd inside a `Join`."""
    frame: FrameType
    optimizers: list[Any] = field(default_factory=list)
    """The optimizers that take part in the step, the outermost first."""
    awaits_gradients: bool = True

    @property
    def plain_parameters(self) -> list[tuple[Any, Identity]]:
        """Returns the parameters that neither DDP, FSDP nor a mesh promises to keep in sync."""
        return [
            (parameter, identity)
            for parameter, identity in self.parameters
            if training_api.is_held(parameter) and not training_api.is_dtensor(parameter)
            if not (identity.is_under_ddp or identity.parts)
        ]

    @property
    def data_parallel_ranks(self) -> tuple[int, ...]:
        """Returns the ranks among which DDP or FSDP2 divides the batch."""
        for parameter, identity in self.parameters:
            mesh: Any = getattr(parameter, "device_mesh", None)
            coordinate = mesh.get_coordinate() if identity.data_dims and mesh else None
            if coordinate:
                index = (*[slice(None)] * identity.data_dims, *coordinate[identity.data_dims :])
                return tuple(mesh.mesh[index].reshape(-1).tolist())
            if identity.ddp_ranks:
                return identity.ddp_ranks
        return ()


class Observer:
    """The base of objects that are told of a step: before it, once it has gradients, and after."""

    def before(self, step: OptimizerStep) -> None: ...

    def with_gradients(self, step: OptimizerStep) -> None: ...

    def after(self, step: OptimizerStep) -> None: ...


class Optimizers:
    """The global optimizer hooks of one process, and the observers that they call."""

    def __init__(self) -> None:
        self._observers: dict[str, Observer] = {}
        self._models = Models()
        self._joins = 0
        self._open: dict[int, OptimizerStep] = {}
        """The step that each thread has begun and not finished, by thread id."""
        for hook in (self._before, self._after):
            torch_api.hide_from_dynamo(hook)
        hooks.register_optimizer_step_pre_hook(self._before)
        hooks.register_optimizer_step_post_hook(self._after)
        patches.watch_ddp_making(self._models.forget)
        patches.watch_joins(self._pass_a_join)

    def observe(self, purpose: str, observer: Observer | None) -> None:
        """Sets the observer for a purpose in place of the last test's, before a test begins.

        None removes the observer.
        """
        self._joins = 0
        self._observers.pop(purpose, None)
        if observer:
            self._observers[purpose] = observer

    def _pass_a_join(self) -> None:
        self._joins += 1

    def _before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        training_api.leave_a_compiled_graph()
        frame = sys._getframe(1)
        if not self._observers or training_api.is_only_making_state(frame):
            return None
        # With a fused optimizer, GradScaler calls even a step that is to be skipped.
        if getattr(optimizer, "found_inf", False):
            return None
        outer = self._open.get(Real.thread_id())
        # A step that has raised is still in `_open`, but its frame is no longer on the stack.
        if outer and _is_below(frame, outer.frame):
            outer.optimizers.append(optimizer)
            return None
        held = [one for group in optimizer.param_groups for one in group["params"]]
        named = zip(held, self._models.identify(optimizer, held), strict=True)
        trained = [pair for pair in named if pair[0].requires_grad or pair[0].grad is not None]
        step = OptimizerStep(trained, lines.locate(frame)[1], self._joins, frame, [optimizer])
        self._open[Real.thread_id()] = step
        self._tell("before", step)
        # With a closure, as in Lightning, the gradients are computed inside the step.
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._telling(args[1], step), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._telling(kwargs["closure"], step)}
        self._tell_gradients(step)
        return None

    def _after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        training_api.leave_a_compiled_graph()
        step = self._open.get(Real.thread_id())
        if step and step.frame is sys._getframe(1):
            del self._open[Real.thread_id()]
            self._tell_gradients(step)
            self._tell("after", step)

    def _telling(self, closure: Callable[..., Any], step: OptimizerStep) -> Callable[..., Any]:
        """Wraps a step's closure, so that the observers are told once it has computed gradients."""

        def told(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            loss = closure(*args, **kwargs)
            self._tell_gradients(step)
            return loss

        return told

    def _tell_gradients(self, step: OptimizerStep) -> None:
        __tracebackhide__ = True
        if step.awaits_gradients:
            step.awaits_gradients = False
            self._tell("with_gradients", step)

    def _tell(self, stage: str, step: OptimizerStep) -> None:
        __tracebackhide__ = True
        with training_api.unobserved():
            for observer in self._observers.values():
                getattr(observer, stage)(step)


@functools.cache
def install() -> Optimizers:
    """Returns the process's optimizer hooks, and registers them on the first call."""
    return Optimizers()


def _is_below(frame: FrameType | None, outer: FrameType) -> bool:
    """Tells whether `frame` is `outer`, or was called from `outer` at any depth."""
    while frame and frame is not outer:
        frame = frame.f_back
    return frame is not None
