"""Ends ranks that were kept between tests, and notes what has gone wrong in them since."""

import pytest

from ...diagnosis.watch import Watch
from ...marks.options import DEFAULT_TIMEOUT, SETTINGS
from ...unpatched import unpatched
from ...verdict.events import Plan
from ...verdict.wording import explain
from ..processes.pools import Pool, Pools
from ..telling import output, reporting
from .supervisor import Supervisor


def retire(
    node: pytest.Item | pytest.Session, pools: Pools, everything: bool, seconds: float | None = None
) -> None:
    """Ends the pools that cannot serve again, or all of them. Adds to `pools.problems`."""
    due = pools.take_pools(everything=everything)
    try:
        while due:
            _retire(node, pools, due.pop(), seconds)
    finally:
        for pool in due:
            pools.dismiss(pool)


@unpatched()
def _retire(
    node: pytest.Item | pytest.Session, pools: Pools, pool: Pool, seconds: float | None
) -> None:
    timeout = node.config.stash[SETTINGS].timeout or DEFAULT_TIMEOUT
    plan = Plan(len(pool.ranks), timeout, timeout, leave_timeout=seconds)
    supervisor = Supervisor(pools, pool, plan, Watch([rank.files.trace for rank in pool.ranks]))
    try:
        pools.problems += (
            f"A kept rank died between tests: rank {known.rank} {known.exited.describe()}. "
            f"The last test that it ran was {pool.last_tests[known.rank]}.\n{known.stack}"
            for known in supervisor.run("start").result.ranks
            if known.exited
        )
        verdict = supervisor.run("teardown")
    except BaseException:
        supervisor.abandon(gently=False)
        raise
    if isinstance(node, pytest.Item):
        output.add_sections(node, "teardown", pool.ranks)
        reporting.pass_on(node, supervisor.reports)
    pools.reap()
    if verdict.outcome == "failed":
        pools.problems.append(
            f"Ranks kept from earlier tests did not end well: {explain(verdict)[0]}\n"
            f"The last test that they ran was {pool.last_tests.get(len(pool.ended))}.\n\n"
            f"{reporting.as_text(verdict, node.config)}"
        )
