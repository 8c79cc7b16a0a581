"""Adopts subclasses of torch's `MultiProcContinuousTest`, on ranks and a group kept for the class.

pytest still runs the class's and the test's set-up and tear-down in the controller.
"""

import contextlib
import functools
import unittest
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from .._compat import pytest_api, torch_harness
from ..backends.backend import Backend
from ..controller.hooks import Hooks
from ..marks import marker
from ..marks.body import Body, CollectedTests
from ..marks.identity import key_of
from ..protocol.orders import BareSession, Environment, Selection
from ..rank.group.world import World
from . import classes


def fits(cls: type) -> bool:
    """Tells whether the class is a `MultiProcContinuousTest`, which some torch releases lack."""
    return issubclass(cls, getattr(torch_harness.module(), "MultiProcContinuousTest", ()))


def refusal(cls: type) -> str | None:
    """Returns the reason why the class cannot be adopted, or None if it can."""
    base = torch_harness.module().MultiProcContinuousTest
    return classes.refusal(cls, base, torch_harness.CONTINUOUS_REPLACED, torch_harness.QUEUES)


class KeptClass:
    """The controller's side of one adopted class, from its first test to its last."""

    def __init__(self, cls: type, session: BareSession, hooks: Hooks) -> None:
        self.cls = cls
        self._session = session
        # Each class has its own `Backend` object, so that no other class gets its ranks.
        self.backend = Backend("adopted", backend="gloo")
        self._started: tuple[int, Environment] | None = None

        def start(size: int) -> None:
            self._started = int(size), hooks.changed_variables()

        self.restore = torch_harness.replace_workers(cls, start)

    def adopt(self, item: pytest.Function) -> None:
        """Replaces the item's function with one that runs the test on the class's ranks."""

        @functools.wraps(item.obj)
        def run() -> None:
            __tracebackhide__ = True
            if self._started is None:
                raise pytest_api.make_skip(classes.NOT_STARTED, at_item=True)
            size, variables = self._started
            test = key_of(item)
            body = ContinuousTest(
                item.instance.id(),
                test=test,
                variables=variables,
                session=self._session,
                only=Selection(test[:1]),
            )
            classes.run_as_the_call(item, marker.Case(self.backend, size, None, True, "none"), body)

        item.obj = run


@dataclass(frozen=True)
class ContinuousTest(Body):
    """The body of such a test in a rank: the test's method on a new instance, with no `setUp`."""

    test_id: str

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        def run(item: pytest.Function) -> None:
            __tracebackhide__ = True
            with _with_skips():
                torch_harness.run_continuous(item.cls, self.test_id)

        item = classes.without_fixtures(collected, self.test, run)
        return item, marker.Case(_backend_of(item.cls), 1)


@functools.cache
def _backend_of(cls: Any) -> Backend:
    """Returns a backend that makes its process group with the class's own code."""

    def init(world: World, store: object, timeout: object) -> None:
        __tracebackhide__ = True
        with _with_skips():
            torch_harness.join_group(cls, world.rank, world.size, world.shared_dir / "rendezvous")

    return Backend("adopted", backend="gloo", init=init)


@contextlib.contextmanager
def _with_skips() -> Iterator[None]:
    """Turns unittest's skips into pytest's, and the exit codes by which torch's decorators skip."""
    __tracebackhide__ = True
    try:
        yield
    except unittest.SkipTest as skip:
        raise pytest_api.make_skip(str(skip), at_item=True) from None
    except SystemExit as leaving:
        raise classes.skip_for(leaving.code) or leaving from None
