import contextlib
import os

from ..launch.agent import Agent
from ..marks.marker import Case
from ..protocol.orders import Job
from .gpus.placement import Placement
from .pools import Pool, Pools


class Jobs:
    """Tells each rank its place in one test's world, and owns the stores in which they meet."""

    def __init__(self, pools: Pools, case: Case, placement: Placement, template: Job) -> None:
        """`template` has what is the same for all ranks."""
        self._pools, self._case, self._placement, self._template = pools, case, placement, template
        self._folder = pools.workspace.new_path("world")
        self.agent: Agent | None = None

    def send(self, pool: Pool, seconds: float) -> None:
        case, placement, leader = self._case, self._placement, self._pools.leader
        if case.torchrun_env:
            self.agent = Agent(self._nodes(), leader.listen() if leader else None)
        for number, rank in enumerate(pool.ranks):
            launched = self.agent.variables(number) if self.agent else {}
            job = self._template._replace(
                rank=number,
                seconds=seconds,
                world_name=self._folder.name,
                env={**launched, **(placement.env[number] if placement.env else {}), **case.env},
                device=placement.devices[number] if placement.devices else None,
                devices_wanted=placement.uncounted,
                devices_are_required=placement.is_required,
                store_address=leader.store_address if leader else None,
                hosts=leader.cluster.hosts(case.size) if leader else 1,
                agent_port=self.agent.port if self.agent else None,
            )
            rank.send(job)
            pool.last_tests[number] = job.body.test[1]

    def close(self, *, has_left: bool) -> None:
        """A group that is kept still needs its store."""
        if self.agent:
            self.agent.close()
        for kind in ("store", "agent") if has_left else ():
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}.{kind}")

    def _nodes(self) -> list[int]:
        case = self._case
        if case.nodes is None and (leader := self._pools.leader):
            return [position.host for position in leader.cluster.positions_for(case.size)]
        return [rank * (case.nodes or 1) // case.size for rank in range(case.size)]
