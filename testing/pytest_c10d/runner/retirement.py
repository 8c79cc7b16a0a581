"""Ends kept ranks, and notes what went wrong in them since their last test."""

import pytest

from ..errors import StartError
from ..options import DEFAULT_TIMEOUT, SETTINGS
from ..unpatched import unpatched
from . import outcome
from .execution import Execution
from .explain import describe_exit, explain
from .fleet import Crew, Fleet
from .merge import merge
from .records import Exited


def retire(
    node: pytest.Item | pytest.Session,
    fleet: Fleet,
    *,
    everything: bool = False,
    seconds: float | None = None,
) -> None:
    """The pools that cannot serve again, or all. Adds to the fleet's problems."""
    pools = fleet.take_pools(everything=everything)
    try:
        while pools:
            _retire(node, fleet, pools.pop(), seconds)
    finally:
        for pool in pools:
            fleet.dismiss(pool)


@unpatched()
def _retire(
    node: pytest.Item | pytest.Session, fleet: Fleet, pool: Crew, seconds: float | None
) -> None:
    dead = set()
    for number, rank in enumerate(pool.ranks):
        if number not in pool.ended and isinstance(exited := rank.receive(), Exited):
            dead.add(number)
            fleet.problems.append(
                f"A kept rank died between tests: rank {number} {describe_exit(exited)}. "
                f"The last test that it ran was {pool.last_tests.get(number)}.\n"
                f"{rank.files.stack()}".rstrip()
            )
    timeout = node.config.stash[SETTINGS].timeout or DEFAULT_TIMEOUT
    live = node.config.getoption("capture") == "no"
    execution = Execution(fleet, pool, timeout, live=live, without=pool.ended | dead)
    try:
        result = execution.leave(exit=True, seconds=seconds)
    except StartError as error:
        execution.abandon(gently=False)
        fleet.problems.append(str(error))
        return
    except BaseException:
        execution.abandon(gently=False)
        raise
    if isinstance(node, pytest.Item):
        execution.take_output(
            lambda stream, text: node.add_report_section("teardown", stream, text)
        )
        outcome.pass_on(node, execution.reports)
    if (verdict := merge(result)).outcome == "failed":
        fleet.problems.append(
            f"Ranks kept from earlier tests did not end well: {explain(verdict, result).summary}\n"
            f"The last test that they ran was {pool.last_tests.get(len(pool.ended))}."
        )
