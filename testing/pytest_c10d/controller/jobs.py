import contextlib
import os
import shutil
from collections.abc import Collection

from ..launch.agent import Agent
from ..launch.torchrun.leader import Leader
from ..launch.workspace import Workspace
from ..marks.body import Body
from ..marks.marker import Case
from ..protocol.orders import Job, Seat
from .gpus.placement import Placement

_NEXT_LAUNCH = 2**30
"""One more bit in each seat's number, which swaps the templates of the ranks."""


class Jobs:
    """Tells each rank its place in one test's world, and owns the stores in which they meet."""

    def __init__(
        self,
        common: Job,
        case: Case,
        placement: Placement,
        workspace: Workspace,
        leader: Leader | None,
        launch: int,
    ) -> None:
        """`common` has what is the same for all ranks. `launch` counts the test's earlier ones."""
        self.common, self._case, self._leader = common, case, leader
        self.folder = workspace.new_path("world")
        self.placement = placement
        self.body: Body = common.body
        self.variables = {**dict.fromkeys(self.body.unset), **case.env}
        """The test's own, which are the same for all ranks."""
        self.agent = (
            Agent(self._nodes(), leader.listen() if leader else None) if case.torchrun_env else None
        )
        self.launched_names: Collection[str] = self.agent.variables(0).keys() if self.agent else ()
        self.seats = [self._seat(rank, launch) for rank in range(case.size)]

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

    def is_like(self, other: "Jobs") -> bool:
        """Whether the group that was made for the other will do for these."""
        ours, theirs = ((one.body.test, one.common[1:], one.seats) for one in (self, other))
        return ours == theirs and self._case == other._case  # noqa: SLF001

    def close(self, *, has_left: bool) -> None:
        """A group that is kept still needs its store."""
        if self.agent:
            self.agent.close()
        if self.common.shake:
            shutil.rmtree(self.common.shake.folder, ignore_errors=True)
        for kind in ("store", "agent") if has_left else ():
            with contextlib.suppress(OSError):
                os.unlink(f"{self.folder}.{kind}")

    def _seat(self, rank: int, launch: int) -> Seat:
        launched = self.agent.variables(rank) if self.agent else {}
        placed = self.placement.env[rank] if self.placement.env else {}
        env = {**self.variables, **launched, **placed, **self._case.env}
        if self._leader:
            # Each launched process has seeds of its own.
            return Seat(0, tuple(env.items()))
        number = (0 if self.body.is_from_a_fork_server else rank) + launch % 2 * _NEXT_LAUNCH
        return Seat(number, tuple(env.items()))

    def _nodes(self) -> list[int]:
        case = self._case
        if case.nodes is None and self._leader:
            return [position.host for position in self._leader.cluster.positions_for(case.size)]
        return [rank * (case.nodes or 1) // case.size for rank in range(case.size)]
