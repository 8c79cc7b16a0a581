"""The rank's end of the rule `replicas`. It writes digests, which `diagnosis.drift` compares."""

import collections
from typing import Any

from ..._compat import training_api
from ...protocol.trace import Replicas
from ..tracer import Tracer
from . import contents
from .models import Identity
from .optimizers import Observer, OptimizerStep


class ReplicaDigests(Observer):
    """For one test."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._step, self._stepped = 1, set[object]()
        self._turns = collections.Counter[tuple[tuple[int, ...], int]]()

    def after(self, step: OptimizerStep) -> None:
        stepped = {(identity.model, identity.names) for _, identity in step.parameters}
        if stepped & self._stepped:
            self._step, self._stepped = self._step + 1, set()
        self._stepped |= stepped
        digests: dict[tuple[int, ...], dict[str, str]] = {}
        for parameter, identity in step.parameters:
            ranks = self._tracer.in_this_world(_replicated_on(parameter, identity))
            if len(ranks) > 1:
                named, name = digests.setdefault(ranks, {}), identity.names[0]
                name += f" of model {identity.model + 1}" * (name in named)
                named[name] = contents.digest(contents.bytes_of(parameter))
        for ranks, named in digests.items():
            self._turns[ranks, step.joins] += 1
            turn = self._turns[ranks, step.joins]
            self._tracer.writer.append(
                Replicas(ranks, step.joins, turn, self._step, step.line, named)
            )


def _replicated_on(parameter: Any, identity: Identity) -> tuple[int, ...]:
    if not training_api.is_dtensor(parameter):
        return identity.replicated_on
    mesh = parameter.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    places = zip(parameter.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in places)
    return tuple(mesh.mesh[index].reshape(-1).tolist())
