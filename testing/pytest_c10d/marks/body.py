"""Where a test's body comes from."""

from dataclasses import dataclass
from typing import Protocol

import pytest

from ..protocol.orders import TestKey
from . import fingerprints, marker


class Body(Protocol):
    """What the controller pickles for each rank, so that the rank knows what to run."""

    @property
    def test(self) -> TestKey:
        """The collected test that it belongs to."""

    def load(self, collected: pytest.Item) -> tuple[pytest.Item, marker.Case]:
        """In the rank: the item whose phases to run, and the case whose group to make."""


@dataclass(frozen=True)
class MarkedTest:
    """The body of a test with the `ranks` marker: the test itself, as the rank collected it."""

    test: TestKey
    fingerprint: fingerprints.Fingerprint | None

    def load(self, collected: pytest.Item) -> tuple[pytest.Item, marker.Case]:
        item = fingerprints.match(collected, self.fingerprint)
        return item, marker.case_of(item)
