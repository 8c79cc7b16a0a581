"""Where a test's body comes from."""

import contextlib
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

import pytest

from ..errors import Misuse
from ..protocol.orders import BareSession, Exits, TestKey
from . import fingerprints, marker, shared


@dataclass
class CollectedTests:
    """What a rank's process has collected."""

    session: pytest.Session
    items: dict[TestKey, pytest.Item] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """The reports of collectors that failed or skipped, by node id."""
    is_on_demand: bool = False
    """A file is collected only once one of its tests is wanted."""
    _cases: dict[pytest.Item, marker.Case] = field(default_factory=dict)

    def case_of(self, item: pytest.Item) -> marker.Case:
        return self._cases.get(item) or marker.case_of(item)

    def work_out_cases(self) -> None:
        """In a template, so that each of its forks need not copy the pages that this takes."""
        for item in self.session.items:
            # A unittest class may compute its size and backend, which is for its ranks to do.
            if marker.is_ranked(item) and not marker.is_testcase(item):
                with contextlib.suppress(Misuse):
                    self._cases[item] = marker.case_of(item)

    def find(self, test: TestKey) -> pytest.Item:
        if self.is_on_demand and test not in self.items:
            self.session.perform_collect([str(self.session.config.rootpath / test[0])])
        if test in self.items:
            return self.items[test]
        problems = [text for nodeid, text in self.problems.items() if test[1].startswith(nodeid)]
        if problems:
            raise Misuse("\n".join(["could not collect this test:", *problems]))
        raise Misuse(
            f"did not collect {test[1]}. Every process must collect the same test ids: "
            "look for parameters that depend on time, chance or the process."
        )


class Body(Protocol):
    """What the controller pickles for each rank, so that the rank knows what to run."""

    exits: ClassVar[Exits] = "crash"
    """What it means if its process exits during the call."""
    scope: ClassVar[Literal["test", "call", "part of the call"]] = "call"
    """What it is of its test. A test may ask for several parts, and catch their failures."""
    is_a_program: ClassVar[bool] = False
    """Its process ends as Python ends a program, and nobody destroys its groups for it."""
    session: BareSession | None = None
    """Set for a script or an adopted test, whose ranks know nothing of the run's tests."""
    unset: tuple[str, ...] = ()
    """The variables that its ranks must not have."""
    recording: str | None = None
    """The folder in which its ranks record their training, if they do."""
    is_from_a_fork_server: bool = False
    """Its real processes would be forks of one, and so share a hash seed."""

    test: TestKey
    """The collected test that it belongs to."""

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        """In the rank: the item whose phases to run, and the case whose group to make."""


RETURNED = pytest.StashKey[bytes]()
"""Set by a body on its item, for the controller."""


@dataclass(frozen=True)
class MarkedTest(Body):
    """The body of a test with the `ranks` marker: the test itself, as the rank collected it."""

    scope = "test"
    test: TestKey
    wanted: fingerprints.Wanted | None
    shared_values: dict[str, bytes]

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        family = fingerprints.family_of(self.wanted, collected.session.config)
        named = collected.items.get(self.test) or (
            family[0] if family else collected.find(self.test)
        )
        item = fingerprints.match(named, family, self.wanted)
        if self.shared_values:
            shared.receive(item, self.shared_values)
        return item, collected.case_of(item)
