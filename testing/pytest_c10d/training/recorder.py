"""The rank's end of `run_ranks.record`. It makes no collective call."""

import pickle
import threading
from pathlib import Path
from typing import Any

import torch

from .._compat import patches, training_api
from ..errors import Misuse
from ..tracing import hooks
from ..tracing.accounts import Listener, Wait
from ..tracing.training import models, optimizers
from ..tracing.training.optimizers import OptimizerStep
from .records import ParameterUpdate, Piece, Update
from .storage import Writer

_BACKWARD_PASSES_SEARCHED = 64
# They choose how an optimizer computes, and not what.
_NO_SETTINGS = ("foreach", "fused", "capturable", "differentiable")
_TENSORS_OF_A_FIRST_STEP = 3


def start(folder: str, rank: int) -> None:
    """Records until the process ends."""
    recorder = _Recorder(Path(folder), rank)
    optimizers.install().observe("recording", recorder)
    hooks.install().listeners.append(recorder)
    patches.watch_backward(recorder.note_precisions)


class _Recorder(optimizers.Observer, Listener):
    """Writes each tensor as it sees it, and each update as it ends."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._rank, self._tensors = rank, Writer(folder, rank)
        self._log, self._lock = folder / f"{rank}.log", threading.Lock()
        self._log.touch()
        self._precisions: set[str] = set()
        self._passes = 0
        self._pieces: dict[int, list[Any]] = {}
        """By a parameter's id, during its step: its value before, and then its gradient."""

    def ended(self, wait: Wait, *, raised: bool = False, is_awaited_in_cpp: bool = False) -> None:
        if wait.issuing and not raised:
            self._write(wait.call)

    def _write(self, record: object) -> None:
        # Opened each time, since a program may end, or fork, at any moment.
        with self._lock, self._log.open("ab") as file:
            pickle.dump(record, file)

    def note_precisions(self, outputs: Any) -> None:
        """The graph shows autocast, FSDP's mixed precision and a program's own casts alike."""
        self._passes += 1
        if self._passes <= _BACKWARD_PASSES_SEARCHED:
            dtypes = training_api.dtypes_in_graph(outputs)
            self._precisions.update(str(dtype).removeprefix("torch.") for dtype in dtypes)

    def before(self, step: OptimizerStep) -> None:
        __tracebackhide__ = True
        held = [parameter for parameter, _ in step.parameters if _is_held(parameter)]
        try:
            whole = sum(parameter.numel() * parameter.element_size() for parameter in held)
            self._tensors.make_room(_TENSORS_OF_A_FIRST_STEP * whole)
        except Misuse as error:
            import pytest  # A script has not imported it.

            # No Exception, which a training loop might catch.
            raise pytest.fail.Exception(f"run_ranks.record: {error}", pytrace=False) from None
        self._pieces |= {id(parameter): [self._tensors.put(parameter)] for parameter in held}
        if any(map(training_api.uses_tf32, held)):
            self._precisions.add("tf32")

    def with_gradients(self, step: OptimizerStep) -> None:
        for parameter, _ in step.parameters:
            if pieces := self._pieces.get(id(parameter)):
                gradient = parameter.grad
                pieces.append(None if gradient is None else self._tensors.put(gradient))

    def after(self, step: OptimizerStep) -> None:
        # An inner optimizer does the work, and under ZeRO it has only this rank's share.
        owners: dict[int, Any] = {}
        settings: dict[int, dict[str, object]] = {}
        for optimizer in step.optimizers[1:] or step.optimizers:
            for group in optimizer.param_groups:
                owners |= dict.fromkeys(map(id, group["params"]), optimizer)
                settings |= dict.fromkeys(map(id, group["params"]), _settings_of(group, optimizer))
        updates = [
            ParameterUpdate(
                self._rank,
                *(identity.model, identity.names, identity.stage, identity.position),
                replicated_on=hooks.install().in_this_world(identity.replicated_on),
                line=step.line,
                before=pieces[0],
                gradient=pieces[1],
                after=self._tensors.put(parameter),
                state=self._state_of(parameter, owners.get(id(parameter))),
                settings=settings.get(id(parameter)),
            )
            for parameter, identity in step.parameters
            if (pieces := self._pieces.pop(id(parameter), None))
        ]
        roots = {one.model: one.root() for _, one in step.parameters if one.root}.values()
        obstacles = (
            text for root in roots if root is not None for text in models.obstacles_in(root)
        )
        self._write(
            Update(tuple(updates), step.joins, frozenset(self._precisions), tuple(obstacles))
        )

    def _state_of(self, parameter: torch.Tensor, optimizer: Any) -> dict[str, Piece] | None:
        if optimizer is None:
            return None
        # Not by index, which would make an entry.
        state = optimizer.state.get(parameter)
        return {
            str(name): self._tensors.put(
                value
                if isinstance(value, torch.Tensor)
                else torch.tensor(value, dtype=torch.float64)
            )
            for name, value in (state.items() if isinstance(state, dict) else ())
            if isinstance(value, (torch.Tensor, int, float))
        }


def _is_held(parameter: Any) -> bool:
    """A rank outside a DTensor's mesh has none of it, nor has a stage of another's parameters."""
    is_outside = (
        training_api.is_dtensor(parameter) and parameter.device_mesh.get_coordinate() is None
    )
    return not (is_outside or parameter.is_meta)


def _settings_of(group: dict[str, Any], optimizer: Any) -> dict[str, object]:
    names = (name for name in optimizer.defaults if name in group and name not in _NO_SETTINGS)
    return {name: value for name in names if (value := _plain(group[name])) is not None}


def _plain(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, (bool, str)):
        return value
    is_a_number = hasattr(value, "__float__") and getattr(value, "numel", lambda: 1)() == 1
    return float(value) if is_a_number else None  # type: ignore[arg-type]
