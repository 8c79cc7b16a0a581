"""Ends kept ranks, and notes what went wrong in them since their last test."""

import pytest

from ..marks.options import DEFAULT_TIMEOUT, SETTINGS
from ..protocol.reports import Exited
from ..unpatched import unpatched
from ..verdict.wording import explain
from . import reporting
from .execution import Execution
from .pools import Pool, Pools


def retire(
    node: pytest.Item | pytest.Session,
    pools: Pools,
    *,
    everything: bool = False,
    seconds: float | None = None,
) -> None:
    """The pools that cannot serve again, or all. Adds to `pools.problems`."""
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
    dead = set()
    for number, rank in enumerate(pool.ranks):
        if number not in pool.ended and isinstance(exited := rank.receive(), Exited):
            dead.add(number)
            pools.problems.append(
                f"A kept rank died between tests: rank {number} {exited.describe()}. "
                f"The last test that it ran was {pool.last_tests.get(number)}.\n"
                f"{rank.files.stack()}".rstrip()
            )
    timeout = node.config.stash[SETTINGS].timeout or DEFAULT_TIMEOUT
    live = node.config.getoption("capture") == "no"
    execution = Execution(pools, pool, timeout, live=live, without=pool.ended | dead)
    try:
        verdict = execution.leave(exit=True, seconds=seconds)
    except BaseException:
        execution.abandon(gently=False)
        raise
    if isinstance(node, pytest.Item):
        execution.take_output(
            lambda stream, text: node.add_report_section("teardown", stream, text)
        )
        reporting.pass_on(node, execution.reports)
    if verdict.outcome == "failed":
        pools.problems.append(
            f"Ranks kept from earlier tests did not end well: {explain(verdict)[0]}\n"
            f"The last test that they ran was {pool.last_tests.get(len(pool.ended))}."
        )
