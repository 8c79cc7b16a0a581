"""Ends ranks that were kept between tests, and notes what has gone wrong in them since."""

import pytest

from ...marks.options import DEFAULT_TIMEOUT, SETTINGS
from ...protocol.orders import Phase
from ...unpatched import unpatched
from ...verdict.events import Plan
from ...verdict.wording import explain
from ..processes.pools import Pool, Pools
from ..telling import output, reporting
from .supervisor import Supervisor


@unpatched()
def retire(
    node: pytest.Item | pytest.Session, pools: Pools, everything: bool, seconds: float | None = None
) -> None:
    """Ends the pools that cannot serve again, or with `everything` all pools.

    Whatever goes wrong in their ranks is added to `pools.problems`.
    """
    # A pool is empty if its ranks could not be started.
    due = [pool for pool in pools.take_pools(everything=everything) if pool.ranks]
    try:
        while due:
            pool = due.pop()
            _ask_for("teardown", node, pools, pool, len(pool.ranks), seconds)
    finally:
        for pool in due:
            pools.dismiss(pool, len(pool.ranks))


def leave_group(item: pytest.Item, pools: Pools, pool: Pool) -> None:
    """Makes the members of a pool's kept group destroy it. If that fails, the pool is lost."""
    assert pool.group is not None
    _ask_for("leave", item, pools, pool, pool.group[1])
    pool.group = None


def _ask_for(
    phase: Phase,
    node: pytest.Item | pytest.Session,
    pools: Pools,
    pool: Pool,
    size: int,
    seconds: float | None = None,
) -> None:
    """Runs a phase on a pool's first `size` ranks outside any test, and notes any problem."""
    timeout = node.config.stash[SETTINGS].timeout or DEFAULT_TIMEOUT
    supervisor = Supervisor(pools, pool, Plan(size, timeout, timeout, leave_timeout=seconds))
    try:
        pools.problems += (
            f"A kept rank died between tests: rank {known.rank} {known.exited.describe()}. "
            f"The last test that it ran was {pool.last_tests[known.rank]}.\n{known.stack}"
            for known in supervisor.run("start").result.ranks
            if known.exited
        )
        verdict = supervisor.run(phase)
    except BaseException:
        supervisor.abandon(gently=False)
        raise
    if isinstance(node, pytest.Item):
        output.add_sections(node, "teardown", supervisor.ranks)
        reporting.pass_on(node, supervisor.reports)
    pools.reap()
    if verdict.outcome == "failed":
        pools.problems.append(
            f"Ranks kept from earlier tests did not end well: {explain(verdict)[0]}\n"
            f"The last test that they ran was {pool.last_tests.get(pool.ended)}.\n\n"
            f"{reporting.as_text(verdict, node.config)}"
        )
