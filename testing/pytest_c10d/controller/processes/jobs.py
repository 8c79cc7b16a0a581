import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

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
    *("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DIST_INIT_"),
    # A rank has torch read it again.
    "TORCH_DISTRIBUTED_DEBUG",
    # Importing torch._dynamo sets it.
    "TORCHINDUCTOR_CACHE_DIR",
)


class EarlyVariables(NamedTuple):
    """Picks the variables that a fork server must have, because it is too late after the fork."""

    set_while_collecting: Callable[[], Mapping[str, str | None]]
    has_packages: bool

    def of(self, variables: Mapping[str, str | None], declared: Collection[str]) -> Environment:
        """A conftest may set some for torch. A preloaded package may read any `declared` one."""
        collected = self.set_while_collecting()
        names = {name for name in collected if name.startswith(_READ_BY_LIBRARIES)}
        names |= {name for name in variables if name.startswith(_READ_AT_START)}
        names.update(declared if self.has_packages else ())
        # The run's usual servers are pretending, which cannot be undone.
        names.update([PRETEND] if variables.get(PRETEND) == "" else ())
        values = {**collected, **variables}
        return tuple(
            (name, values[name]) for name in sorted(names) if not name.startswith(_READ_LATER)
        )


class Jobs:
    """Tells each rank its place in one test's world, and owns the stores in which they meet."""

    def __init__(
        self,
        common: Job,
        case: Case,
        placement: Placement,
        workspace: Workspace,
        leader: Leader | None,
    ) -> None:
        """`common` has what is the same for all ranks."""
        self.common, self._case, self._leader = common, case, leader
        self.folder = workspace.new_path("world")
        self.placement = placement
        self.has_tags = case.backend.supports("tags") or bool(case.pretend_gpus)
        self.body: Body = common.body
        self.variables = {**dict(self.body.variables), **case.env}
        """The test's own, which are the same for all ranks."""
        self.agent = (
            Agent(self._nodes(), leader.listen() if leader else None) if case.torchrun_env else None
        )
        self.seats: list[Seat] = []

    def give_seats(
        self, isolation: Isolation, launch: int, early: EarlyVariables, for_the_kept: Selection
    ) -> None:
        """Says how each rank is to be started. `launch` counts the test's earlier ones."""
        body, is_fresh = self.body, isolation == "process"
        common = Seat(
            kind="script" if body.is_a_script else "fresh" if is_fresh else "kept",
            early=early.of(self.variables, self._case.env),
            session=body.session,
            only=body.only if is_fresh or body.session else for_the_kept,
        )
        self.seats = [
            common._replace(number=self._number(rank, launch * is_fresh), env=self._env(rank))
            for rank in range(self._case.size)
        ]

    def of(self, rank: int, seconds: float) -> Job:
        placement, leader = self.placement, self._leader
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
        """A group that is kept still needs its store."""
        if self.agent:
            self.agent.close()
        if self.common.shake:
            shutil.rmtree(self.common.shake.folder, ignore_errors=True)
        for kind in ("store", "agent") if has_left else ():
            with contextlib.suppress(OSError):
                os.unlink(f"{self.folder}.{kind}")

    def _env(self, rank: int) -> Environment:
        launched = self.agent.variables(rank) if self.agent else {}
        placed = self.placement.env[rank] if self.placement.env else {}
        return tuple({**self.variables, **launched, **placed, **self._case.env}.items())

    def _number(self, rank: int, launch: int) -> int:
        if self._leader:
            # Each launched process has seeds of its own.
            return 0
        shake = self.common.shake
        shift = shake.variation.number if shake and shake.variation.kind == "seed" else 0
        # With each launch the ranks change places, so that none has the hashes of its last one.
        place = (0 if self.body.is_from_a_fork_server else rank) + launch
        return place % max(self._case.size, 2) + shift

    def _nodes(self) -> list[int]:
        case = self._case
        if case.nodes is None and self._leader:
            return [position.host for position in self._leader.cluster.positions_for(case.size)]
        return [rank * (case.nodes or 1) // case.size for rank in range(case.size)]
