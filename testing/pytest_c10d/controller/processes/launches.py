"""Numbers the launches of each test and fixture, so that each launch has seeds of its own."""

from collections.abc import Generator
from typing import Any, NamedTuple

import pytest


class Launch(NamedTuple):
    """The identity of one start of ranks, from which the ranks' seeds are made."""

    owner: str
    """The test or the fixture that has asked for the launch."""
    number: int = 0

    @property
    def name(self) -> str:
        return f"{self.owner} #{self.number}" if self.number else self.owner


class Launches:
    """The plugin that counts each test's launches, so that each launch has seeds of its own.

    A fixture that outlives a test has a count of its own. Otherwise a test's seeds would depend on
    whether that test was the one to set the fixture up.
    """

    def __init__(self) -> None:
        self._of_the_test = 0
        self._of_fixtures: list[Launch] = []

    def next(self, test: str) -> Launch:
        """Counts a new launch, and returns it.

        The launch belongs to `test`, unless a fixture of a wider scope is being set up.
        """
        if self._of_fixtures:
            last = self._of_fixtures.pop()
            self._of_fixtures.append(last._replace(number=last.number + 1))
            return self._of_fixtures[-1]
        self._of_the_test += 1
        return Launch(test, self._of_the_test - 1)

    def pytest_runtest_logstart(self) -> None:
        self.begin_test()

    def begin_test(self) -> None:
        self._of_the_test = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        owner = f"{request.node.nodeid} {fixturedef.argname} {request.param_index}"
        self._of_fixtures.append(Launch(owner))
        try:
            return (yield)
        finally:
            self._of_fixtures.pop()
