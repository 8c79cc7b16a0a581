"""Where a test's body comes from."""

from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import pytest

from ..errors import Misuse
from ..protocol.orders import TestKey
from . import fingerprints, marker, shared


@dataclass
class Catalogue:
    """What a rank's process has collected."""

    session: pytest.Session
    items: dict[TestKey, pytest.Item] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """The reports of collectors that failed or skipped, by node id."""

    def find(self, test: TestKey) -> pytest.Item:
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

    is_program: ClassVar[bool]
    """It is a process's whole life: it may end with exit 0, and pytest's filters do not apply."""

    @property
    def test(self) -> TestKey:
        """The collected test that it belongs to."""

    def load(self, catalogue: Catalogue) -> tuple[pytest.Item, marker.Case]:
        """In the rank: the item whose phases to run, and the case whose group to make."""


RETURNED = pytest.StashKey[bytes]()
"""Set by a body on its item, for the controller."""


@dataclass(frozen=True)
class MarkedTest:
    """The body of a test with the `ranks` marker: the test itself, as the rank collected it."""

    is_program: ClassVar[bool] = False
    test: TestKey
    fingerprint: fingerprints.Fingerprint | None
    shared_values: dict[str, bytes]

    def load(self, catalogue: Catalogue) -> tuple[pytest.Item, marker.Case]:
        item = fingerprints.match(catalogue.find(self.test), self.fingerprint)
        if self.shared_values:
            shared.receive(item, self.shared_values)
        return item, marker.case_of(item)
