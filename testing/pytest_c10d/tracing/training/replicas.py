"""Writes digests of a rank's parameters for the rule `replicas`.

`diagnosis.drift` compares them.
"""

import collections
from typing import Any

from ..._compat import training_api
from ...protocol.trace import Averaged, Replicas
from ..accounts import Listener, Wait
from ..tracer import Tracer
from . import contents
from .models import Identity
from .optimizers import Observer, OptimizerStep


class ReplicaDigests(Observer, Listener):
    """The writer of the parameters' digests after each optimizer step of one test."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._step = 1
        self._stepped = set[object]()
        self._turns = collections.Counter[tuple[tuple[int, ...], int]]()
        self._reduced: dict[object, tuple[int, ...]] = {}
        """The ranks of each all-reduce since the last step, by the shape of its tensor."""
        self._began: dict[object, str] = {}
        """The digest of each plain parameter before its first step."""
        self._unsynced: set[object] | None = None
        """The shapes of the parameters stepped under `no_sync`, until a parameter is averaged."""

    def ended(self, wait: Wait, *, raised: bool = False, is_awaited_in_cpp: bool = False) -> None:
        if wait.call.op == "all_reduce" and wait.group and wait.call.shape:
            self._reduced[tuple(wait.call.shape)] = tuple(sorted(wait.group.members))
            if self._unsynced and not wait.call.purpose and wait.call.shape in self._unsynced:
                self._unsynced.clear()
                self._tracer.writer.append(Averaged())

    def before(self, step: OptimizerStep) -> None:
        for parameter, identity in step.plain_parameters:
            key = (identity.model, identity.names)
            if key not in self._began:
                self._began[key] = _digest(parameter)

    def after(self, step: OptimizerStep) -> None:
        stepped = {(identity.model, identity.names) for _, identity in step.parameters}
        if stepped & self._stepped:
            self._step = self._step + 1
            self._stepped = set()
        self._stepped |= stepped
        digests: dict[tuple[int, ...], dict[str, str]] = {}
        for parameter, identity in step.parameters:
            ranks = self._tracer.in_this_world(_replicated_on(parameter, identity))
            if len(ranks) > 1:
                named = digests.setdefault(ranks, {})
                name = identity.names[0]
                if name in named:
                    name += f" of model {identity.model + 1}"
                named[name] = _digest(parameter)
        for ranks, named in digests.items():
            self._write(step, ranks, named)
        self._write_those_reduced_by_hand(step)

    def _write_those_reduced_by_hand(self, step: OptimizerStep) -> None:
        """Writes the digests of plain parameters, if the program seems to reduce gradients itself.

        An all_reduce in the shape of a gradient is taken as a promise to keep the model equal.
        """
        plain = [pair for pair in step.plain_parameters if pair[0].grad is not None]
        groups = (self._reduced.get(tuple(parameter.shape), ()) for parameter, _ in plain)
        ranks = max(groups, key=len, default=())
        if len(ranks) > 1:
            named = {one.names[0]: _digest(parameter) for parameter, one in plain}
            began = {one.names[0]: self._began[one.model, one.names] for _, one in plain}
            self._write(step, ranks, named, began)
        self._reduced.clear()

    def _write(
        self,
        step: OptimizerStep,
        ranks: tuple[int, ...],
        digests: dict[str, str],
        began: dict[str, str] | None = None,
    ) -> None:
        if began is None:
            self._turns[ranks, step.joins] += 1
            turn = self._turns[ranks, step.joins]
        else:
            # Gradients are reduced by hand only now and then, so the ranks' records of that are
            # matched by the step's own number.
            turn = self._step
        record = Replicas(ranks, step.joins, turn, self._step, step.line, digests, began)
        wrappers = {identity.ddp() for _, identity in step.parameters if identity.ddp}
        if any(one and not one.require_backward_grad_sync for one in wrappers):
            record = record._replace(is_unsynced=True)
            if self._unsynced is None:
                self._unsynced = {tuple(parameter.shape) for parameter, _ in step.parameters}
        self._tracer.writer.append(record)


def _digest(parameter: Any) -> str:
    return contents.digest(contents.bytes_of(parameter))


def _replicated_on(parameter: Any, identity: Identity) -> tuple[int, ...]:
    """Returns the ranks that should hold the same values of a parameter as this rank does."""
    if not training_api.is_dtensor(parameter):
        return identity.replicated_on
    mesh = parameter.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    places = zip(parameter.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in places)
    return tuple(mesh.mesh[index].reshape(-1).tolist())
