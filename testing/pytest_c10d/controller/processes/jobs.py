"""Builds what each rank is told: a `Seat` to start its process, and a `Job` to join a test."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple

from ...early.script import PRETEND
from ...launch.agent import Agent
from ...launch.torchrun.leader import Leader
from ...launch.workspace import Workspace
from ...marks.body import Body
from ...marks.marker import Case
from ...protocol.orders import Environment, Isolation, Job, Seat, Selection
from ..gpus.placement import Placement

_READ_BY_LIBRARIES = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS_")
_READ_AT_START = (*_READ_BY_LIBRARIES, "LD_", "DYLD_", "PYTHON")
_READ_LATER = (
    "TORCH_NCCL_",
    "TORCH_GLOO_",
    "TORCH_DIST_INIT_",
    # A rank makes torch read this variable again.
    "TORCH_DISTRIBUTED_DEBUG",
    # Importing torch._dynamo sets this variable.
    "TORCHINDUCTOR_CACHE_DIR",
)


class EarlyVariables(NamedTuple):
    """The rules for which variables a fork server must have, since after the fork is too late."""

    set_while_collecting: Callable[[], Mapping[str, str | None]]
    """Returns the variables that the controller's collection has set."""
    has_packages: bool
    """Whether `c10d_preload` names any package."""

    def of(self, variables: Mapping[str, str | None], declared: Collection[str]) -> Environment:
        """Returns the variables that the fork server of a test must have as it starts.

        They come from the test's `variables`, and from those that a conftest has set for torch. If
        packages are preloaded, they include every `declared` name, since a package may read any.
        """
        collected = self.set_while_collecting()
        names = {name for name in collected if name.startswith(_READ_BY_LIBRARIES)}
        names |= {name for name in variables if name.startswith(_READ_AT_START)}
        if self.has_packages:
            names.update(declared)
        if variables.get(PRETEND) == "":
            # The run's usual fork servers have pretend GPUs, which a fork cannot undo.
            names.add(PRETEND)
        values = {**collected, **variables}
        return tuple(
            (name, values[name]) for name in sorted(names) if not name.startswith(_READ_LATER)
        )


class Jobs:
    """The seats and jobs of one test's ranks, and the owner of the stores in which they meet."""

    def __init__(
        self,
        common: Job,
        case: Case,
        placement: Placement,
        workspace: Workspace,
        leader: Leader | None,
    ) -> None:
        """Takes as `common` a job with the fields that are the same for all ranks."""
        self.common = common
        self._case = case
        self._leader = leader
        self.folder = workspace.new_path("world")
        self.placement = placement
        self.has_tags = case.backend.supports("tags") or bool(case.pretend_gpus)
        self.body: Body = common.body
        self.variables = {**dict(self.body.variables), **case.env}
        """The test's own environment variables, which are the same for all ranks."""
        self.agent = (
            Agent(self._nodes(), leader.listen() if leader else None) if case.torchrun_env else None
        )
        self.seats: list[Seat] = []

    def give_seats(
        self, isolation: Isolation, launch: int, early: EarlyVariables, for_the_kept: Selection
    ) -> None:
        """Fills `seats`, which say how each rank is to be started.

        `launch` is the number of the test's earlier launches. `for_the_kept` is the selection of
        tests that kept ranks collect.
        """
        body = self.body
        is_fresh = isolation == "process"
        kind: Literal["kept", "fresh", "script"]
        if body.is_a_script:
            kind = "script"
        elif is_fresh:
            kind = "fresh"
        else:
            kind = "kept"
        common = Seat(
            kind=kind,
            early=early.of(self.variables, self._case.env),
            session=body.session,
            only=body.only if is_fresh or body.session else for_the_kept,
        )
        self.seats = [
            common._replace(number=self._number(rank, launch * is_fresh), env=self._env(rank))
            for rank in range(self._case.size)
        ]

    def of(self, rank: int, seconds: float) -> Job:
        """Returns the job of one rank, which gets `seconds` to make the group."""
        placement = self.placement
        leader = self._leader
        return self.common._replace(
            rank=rank,
            seconds=seconds,
            world_name=self.folder.name,
            env=self.seats[rank].env,
            device=placement.devices[rank] if placement.devices else None,
            devices_wanted=placement.uncounted,
            devices_are_required=placement.is_required,
            store_address=leader.store_address if leader else None,
            hosts=leader.cluster.hosts(self._case.size) if leader else 1,
            agent_port=self.agent.port if self.agent else None,
        )

    def close(self, *, has_left: bool) -> None:
        """Closes the agent, and removes the launch's files.

        The stores' files stay unless the ranks have left their group, since a kept group still
        needs its store.
        """
        if self.agent:
            self.agent.close()
        if self.common.shake:
            shutil.rmtree(self.common.shake.folder, ignore_errors=True)
        if has_left:
            for kind in ("store", "agent"):
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.folder}.{kind}")

    def _env(self, rank: int) -> Environment:
        launched = self.agent.variables(rank) if self.agent else {}
        placed = self.placement.env[rank] if self.placement.env else {}
        return tuple({**self.variables, **launched, **placed, **self._case.env}.items())

    def _number(self, rank: int, launch: int) -> int:
        """Returns the number of a rank's seat, which picks the seeds of its process."""
        if self._leader:
            # Each launched process has seeds of its own.
            return 0
        shake = self.common.shake
        shift = shake.variation.number if shake and shake.variation.kind == "seed" else 0
        # The ranks change seats with each launch, so that no rank has its last launch's hash seed.
        place = (0 if self.body.is_from_a_fork_server else rank) + launch
        return place % max(self._case.size, 2) + shift

    def _nodes(self) -> list[int]:
        """Returns the number of the real or pretend machine that each rank is on."""
        case = self._case
        if case.nodes is None and self._leader:
            return [position.host for position in self._leader.cluster.positions_for(case.size)]
        return [rank * (case.nodes or 1) // case.size for rank in range(case.size)]
