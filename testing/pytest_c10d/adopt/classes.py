"""The code shared by the adoption of `MultiProcessTestCase` and `MultiProcContinuousTest`."""

import dataclasses
import inspect
from collections.abc import Callable, Collection

import pytest

from .._compat import pytest_api, torch_harness
from ..controller.hooks import HOOKS
from ..controller.running.ranked_test import RankedTest
from ..controller.telling import reporting
from ..marks import marker
from ..marks.body import Body, CollectedTests
from ..marks.options import SETTINGS
from ..protocol.orders import TestKey
from .common import WHY_NOT_ADOPTED

NOT_STARTED = "setUp started no processes, so the test did not run"


def refusal(cls: type, base: type, replaced: Collection[str], gone: Collection[str]) -> str | None:
    """Returns the reason why a subclass of torch's `base` cannot be adopted, or None if it can.

    Adoption puts the methods in `replaced` and the attributes in `gone` out of use, so the class
    must neither override those methods nor use those attributes.
    """
    for name in replaced:
        if inspect.getattr_static(cls, name, None) is not inspect.getattr_static(base, name, None):
            return f"it overrides {name}"
    return next((f"it uses self.{name}" for name in gone if name in names_used(cls)), None)


def names_used(cls: type) -> set[str]:
    """Returns the attribute and global names that a class's methods use, apart from torch's."""
    own = (ancestor for ancestor in cls.__mro__ if not ancestor.__module__.startswith("torch."))
    members = (getattr(one, "__func__", one) for ancestor in own for one in vars(ancestor).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return {name for one in functions if inspect.isfunction(one) for name in one.__code__.co_names}


def without_fixtures(
    collected: CollectedTests,
    test: TestKey,
    run: Callable[[pytest.Function], None],
) -> pytest.Function:
    """Returns the collected test in a rank, changed so that it does nothing but call `run`.

    The test then has no setup or teardown, as in torch's own processes.
    """
    item = collected.find(test)
    assert isinstance(item, pytest.Function)

    def runtest() -> None:
        __tracebackhide__ = True
        run(item)

    nothing = torch_harness.nothing
    vars(item).update(setup=nothing, teardown=nothing, runtest=runtest)
    # Marks apply to the controller's side of the test, so the rank must not act on them again.
    for node in item.listchain():
        node.own_markers.clear()
    return item


def skip_for(exit_code: object) -> BaseException | None:
    """Returns the skip that an exit code stands for in torch's harness, or None for other codes."""
    skips = (
        one for one in torch_harness.module().TEST_SKIPS.values() if one.exit_code == exit_code
    )
    return next((pytest_api.make_skip(skip.message, at_item=True) for skip in skips), None)


def run_as_the_call(item: pytest.Function, case: marker.Case, body: Body) -> None:
    """Runs the test on ranks, from within the item's call phase, and raises unless it passed."""
    __tracebackhide__ = True
    settings = item.config.stash[SETTINGS]
    pools = item.config.stash[HOOKS].controller.pools
    timeout = settings.timeout or torch_harness.module().get_timeout(item.instance.id())
    case = dataclasses.replace(case, timeout=timeout, rules=settings.rules)
    item.stash[WHY_NOT_ADOPTED] = ""
    reporting.end_phase(item, RankedTest(item, pools, case, body).run_whole())
