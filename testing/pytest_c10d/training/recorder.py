"""Writes a recording in a rank, for `run_ranks.record`, without making any collective call."""

import contextlib
import functools
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._compat import patches, training_api
from .._compat.training_api import FlatPart
from ..errors import Misuse
from ..tracing import hooks
from ..tracing.accounts import Listener, Wait
from ..tracing.training import models, optimizers
from ..tracing.training.inputs import Inputs
from ..tracing.training.models import Identity
from ..tracing.training.optimizers import OptimizerStep
from ..tracing.training.others import Others
from ..unpatched import Real
from .fairness import Fairness
from .records import Ending, ParameterUpdate, Piece, Request, Update
from .storage import Writer

_BACKWARD_PASSES_SEARCHED = 64
# These options choose how an optimizer computes, and not what it computes.
_NO_SETTINGS = ("foreach", "fused", "capturable", "differentiable")
_TENSORS_OF_A_FIRST_STEP = 3
_MOST_BYTES_OF_OTHERS = 2**28
_SECONDS_FOR_PEERS_TO_STOP = 30.0

_Key = tuple[int, int | None, int]
"""What identifies a parameter on one rank: its model, its pipeline stage and its position."""


class Stopped(SystemExit):
    """The exit that ends a program once it has taken the steps which were asked for."""


class Recorder(optimizers.Observer, Listener):
    """The observer of one rank's optimizers and calls, which stays until the process ends.

    It writes each tensor as soon as it sees the tensor, and each update as the update ends.
    """

    def __init__(self, request: Request, rank: int, size: int) -> None:
        self._request = request
        self._rank = rank
        self._size = size
        self._folder = folder = Path(request.folder)
        self._tensors = Writer(folder, rank)
        self._log = folder / f"{rank}.log"
        self._log.touch()
        self._lock = threading.Lock()
        self._precisions: set[str] = set()
        self._passes = self._steps = 0
        self._inputs = Inputs()
        self._others = Others()
        self._other_pieces: dict[str, Piece | None] = {}
        self._stepped: dict[_Key, tuple[torch.Tensor, FlatPart | None, torch.Size]] = {}
        """The parameters of the current or the last step, with the shapes that they had then."""
        self._pieces: dict[_Key, list[Any]] = {}
        """For each parameter of the current update, its value before and then its gradient."""
        self._fairness = None
        if request.terms:
            orders_to = None if rank else folder
            self._fairness = Fairness(request.terms, request.seed, orders_to, self._write)
        optimizers.install().observe("recording", self)
        hooks.install().listeners.append(self)
        patches.watch_loading(functools.cache(lambda: self._write("loader")))
        patches.around_model_calls(self._around_a_call)
        patches.around_backward(self._around_a_backward_pass)

    @contextlib.contextmanager
    def until_the_end(self) -> Iterator[None]:
        """Surrounds a recorded function, and finishes the recording when it returns or is stopped.

        A function's end, unlike a script's, is not the end of its process.
        """
        __tracebackhide__ = True
        with contextlib.suppress(Stopped):
            yield
        self.finish()

    def finish(self) -> None:
        """Records what the program has made of its weights after the last step."""
        with training_api.unobserved():
            if self._stepped:
                weights = {
                    key: self._tensors.put(parameter, part)
                    for key, (parameter, part, shape) in self._stepped.items()
                    if parameter.shape == shape and training_api.is_held(parameter)
                }
                self._write(Ending(weights, self._put_others()))
        self._let_go()

    def ended(self, wait: Wait, *, raised: bool = False, is_awaited_in_cpp: bool = False) -> None:
        """Records a distributed call that was issued without an error."""
        if wait.issuing and not raised:
            self._write(wait.call)

    def before(self, step: OptimizerStep) -> None:
        """Records the weights as an optimizer's `step` begins, or stops the program there."""
        __tracebackhide__ = True
        held = list(_held_in(step))
        is_new = not self._stepped or any(_key(one) in self._stepped for _, one, _ in held)
        if is_new and held:
            self._begin_step(step)
        self._make_room([parameter for parameter, _ in step.parameters])
        self._others.find([identity for _, identity in step.parameters])
        self._other_pieces = self._put_others() if is_new else {}
        for parameter, identity, part in held:
            self._stepped[_key(identity)] = parameter, part, parameter.shape
            self._pieces[_key(identity)] = [self._tensors.put(parameter, part)]
            if training_api.uses_tf32(parameter, identity.names[0]):
                self._precisions.add("tf32")
        if self._fairness:
            self._fairness.begin_step(step.optimizers[0])

    def with_gradients(self, step: OptimizerStep) -> None:
        """Records the gradients that an optimizer's `step` uses."""
        # GradScaler leaves it to a fused optimizer to unscale the gradients.
        scale = getattr(step.optimizers[0], "grad_scale", None)
        for parameter, identity, part in _held_in(step):
            gradient = parameter.grad
            if gradient is not None and isinstance(scale, torch.Tensor):
                gradient = gradient / scale.item()
            elif gradient is None and part and not part.length:
                gradient = parameter
            piece = None if gradient is None else self._tensors.put(gradient, part)
            self._pieces[_key(identity)].append(piece)

    def after(self, step: OptimizerStep) -> None:
        """Records the new weights, state and settings, and writes the update to the log."""
        # An inner optimizer does the work, and under ZeRO it has only this rank's share.
        owners: dict[int, torch.optim.Optimizer] = {}
        settings: dict[int, dict[str, object]] = {}
        for optimizer in step.optimizers[1:] or step.optimizers:
            for group in optimizer.param_groups:
                owners |= dict.fromkeys(map(id, group["params"]), optimizer)
                settings |= dict.fromkeys(map(id, group["params"]), _settings_of(group, optimizer))
        updates = []
        for parameter, identity, part in _held_in(step):
            before, gradient = self._pieces.pop(_key(identity))
            update = ParameterUpdate(
                self._rank,
                identity.model,
                identity.names,
                identity.stage,
                identity.position,
                replicated_on=hooks.install().in_this_world(identity.replicated_on),
                data_dims=identity.data_dims,
                line=(os.path.realpath(step.line[0]), *step.line[1:]),
                before=before,
                gradient=gradient,
                after=self._tensors.put(parameter, part),
                state=self._state_of(parameter, part, owners.get(id(parameter))),
                settings=settings.get(id(parameter)),
            )
            updates.append(update)
        base_rate = _plain(step.optimizers[-1].defaults.get("lr"))
        self._write(
            Update(
                tuple(updates),
                step.joins,
                frozenset(self._precisions),
                tuple(self._obstacles(step)),
                self._inputs.take(),
                self._other_pieces,
                world_size=dist.get_world_size() if dist.is_initialized() else 0,
                base_rate=base_rate if isinstance(base_rate, float) else None,
            )
        )
        if self._fairness:
            self._fairness.end_step()

    def _write(self, record: object) -> None:
        # The log is opened for each record, since a program may end, or fork, at any moment.
        with self._lock, self._log.open("ab") as file:
            pickle.dump(record, file)

    def _around_a_call(
        self, module: torch.nn.Module, arguments: object
    ) -> AbstractContextManager[object]:
        self._inputs.note_call(module, arguments)
        return self._steadily()

    def _around_a_backward_pass(self, outputs: Any) -> AbstractContextManager[object]:
        self._inputs.note_backward(outputs)
        self._passes += 1
        if self._passes <= _BACKWARD_PASSES_SEARCHED:
            # The graph shows autocast, FSDP's mixed precision and a program's own casts alike.
            dtypes = training_api.dtypes_in_graph(outputs)
            self._precisions.update(str(dtype).removeprefix("torch.") for dtype in dtypes)
        # A checkpointed part of the model is computed again during the backward pass.
        return self._steadily()

    def _steadily(self) -> AbstractContextManager[object]:
        """Returns the context to run the model in, which is `Steady` in a compared launch."""
        return self._fairness.steady if self._fairness else contextlib.nullcontext()

    def _begin_step(self, step: OptimizerStep) -> None:
        """Counts a new step, or stops the program if it has taken the steps that were asked for.

        A program is stopped only here, so that it has done all that belongs to its last step.
        """
        __tracebackhide__ = True
        self._stepped.clear()
        # Inside a Join, ranks that have run out of data would never get here.
        if self._steps >= (self._request.steps or self._steps + 1) and not step.joins % 2:
            self._let_go()
            self._wait_for_peers()
            raise Stopped(0)
        self._steps += 1

    def _let_go(self) -> None:
        """Drops the references to the program's tensors, and marks this rank as done."""
        self._stepped.clear()
        self._others.let_go()
        (self._folder / f"{self._rank}.done").touch()

    def _wait_for_peers(self) -> None:
        """Waits, for a limited time, until all ranks are done.

        A rank that left at once would break a call that a peer is still in.
        """
        limit = Real.monotonic() + _SECONDS_FOR_PEERS_TO_STOP
        for rank in range(self._size):
            while not (self._folder / f"{rank}.done").exists() and Real.monotonic() < limit:
                Real.sleep(0.01)

    def _make_room(self, parameters: list[torch.Tensor]) -> None:
        """Fails the test if the recording has no room for another step of these parameters."""
        __tracebackhide__ = True
        try:
            self._tensors.make_room(_TENSORS_OF_A_FIRST_STEP * sum(map(_bytes_in, parameters)))
        except Misuse as error:
            import pytest  # Imported late, since a script has not loaded pytest.

            # pytest's failure is not an `Exception`, so a training loop is unlikely to catch it.
            raise pytest.fail.Exception(f"run_ranks.record: {error}", pytrace=False) from None

    def _put_others(self) -> dict[str, Piece | None]:
        """Writes the tensors that no optimizer has, and returns their pieces by name.

        Beyond a limit in bytes, the largest tensors get None. They are mostly frozen weights.
        """
        pieces: dict[str, Piece | None] = {}
        total = 0
        for name, tensor in sorted(self._others.tensors().items(), key=lambda it: _bytes_in(it[1])):
            # This counter belongs to BatchNorm's batch statistics, which are turned off.
            if self._fairness and name.endswith("num_batches_tracked"):
                continue
            total += _bytes_in(tensor)
            pieces[name] = self._tensors.put(tensor) if total <= _MOST_BYTES_OF_OTHERS else None
        return pieces

    def _obstacles(self, step: OptimizerStep) -> Iterator[str]:
        """Yields the words for whatever would give another world size other gradients."""
        has_drawn = self._inputs.has_drawn
        is_steady = self._fairness is not None and has_drawn is not None
        for root in {one.model: one.root() for _, one in step.parameters if one.root}.values():
            if root is not None and not is_steady:
                yield from models.batch_norms_in(root)
                if has_drawn is not False:
                    yield from models.dropouts_in(root)
        if has_drawn:
            yield "the program draws random numbers on its way to the loss"

    def _state_of(
        self,
        parameter: torch.Tensor,
        part: FlatPart | None,
        optimizer: torch.optim.Optimizer | None,
    ) -> dict[str, Piece] | None:
        """Writes the optimizer's state of a parameter.

        Returns None if another rank has that state.
        """
        # Indexing would add an entry to the optimizer's state.
        state = optimizer.state.get(parameter) if optimizer else None
        if optimizer is None or (part and not part.length):
            return None
        if not isinstance(state, dict):
            return {}
        pieces = {}
        for name, value in state.items():
            if isinstance(value, int | float):
                value = torch.tensor(value, dtype=torch.float64)
            if isinstance(value, torch.Tensor):
                is_by_element = value.shape == parameter.shape
                pieces[str(name)] = self._tensors.put(value, part if is_by_element else None)
        return pieces


def _held_in(step: OptimizerStep) -> Iterator[tuple[torch.Tensor, Identity, FlatPart | None]]:
    """Yields the optimizer's tensor, the identity and the FSDP1 part of each model parameter."""
    for parameter, identity in step.parameters:
        if not training_api.is_held(parameter):
            continue
        if not identity.parts:
            yield parameter, identity, None
        for own_identity, part in identity.parts:
            yield parameter, own_identity, part


def _key(identity: Identity) -> _Key:
    return identity.model, identity.stage, identity.position


def _bytes_in(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _settings_of(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, object]:
    names = (name for name in optimizer.defaults if name in group and name not in _NO_SETTINGS)
    return {name: value for name in names if (value := _plain(group[name])) is not None}


def _plain(value: object) -> object:
    """Returns a setting as a float, a bool, a string or a tuple, or None if it is none of those."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, (bool, str)):
        return value
    is_a_number = hasattr(value, "__float__") and getattr(value, "numel", lambda: 1)() == 1
    return float(value) if is_a_number else None  # type: ignore[arg-type]
