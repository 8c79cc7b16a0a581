"""Where a test's body comes from."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import pytest

from ..errors import Misuse
from ..protocol.orders import BareSession, Environment, Exits, Selection, TestKey
from . import fingerprints, marker, shared
from .identity import MADE_OF, key_of, place_of


@dataclass
class CollectedTests:
    """What a rank's process has collected."""

    session: pytest.Session
    problems: dict[str, str] = field(default_factory=dict)
    """The reports of collectors that failed or skipped, by node id."""
    _items: dict[TestKey, pytest.Item] = field(default_factory=dict)

    def add(self, item: pytest.Item) -> None:
        self._items[_within_file(key_of(item))] = item

    def get(self, test: TestKey) -> pytest.Item | None:
        return self._items.get(_within_file(test))

    def find(self, test: TestKey) -> pytest.Item:
        if item := self.get(test):
            return item
        problems = [text for nodeid, text in self.problems.items() if test[1].startswith(nodeid)]
        if problems:
            raise Misuse("\n".join(["could not collect this test:", *problems]))
        raise Misuse(
            f"did not collect {test[1]}. Every process must collect the same test ids: "
            "look for parameters that depend on time, chance or the process."
        )


def _within_file(test: TestKey) -> TestKey:
    """Outside the root folder, how a node id begins depends on the paths that were collected."""
    return test[0], test[1].partition("::")[2]


def shared_collector(item: pytest.Item, other: TestKey) -> object:
    """Gives the innermost class, module or folder that holds both tests, or else the session."""
    path = Path(os.path.normpath(item.config.rootpath / other[0]))
    for node in reversed(item.listchain()[1:-1]):
        classes = node.nodeid.split("::")[1:]
        if path.is_relative_to(node.path) and other[1].split("::")[1:][: len(classes)] == classes:
            return node
    return item.session


def names_of(items: Iterable[pytest.Item]) -> dict[tuple[str, str], set[str]] | None:
    """Gives the `Selection.names` that a rank must collect to have these tests."""
    names: dict[tuple[str, str], set[str]] = {}
    for node in {node for item in items for node in item.listchain()}:
        if isinstance(node.parent, pytest.Module | pytest.Class):
            name = node.stash.get(MADE_OF, node.name)
            if not hasattr(node.parent.obj, name):
                # A plugin has made it up, from who knows what.
                return None
            names.setdefault(place_of(node.parent), set()).add(name)
    return names


def selection_of(item: pytest.Function) -> Selection:
    """Gives the least that a rank must collect to have this test."""
    return Selection(key_of(item)[:1], names_of([item]) or None)


@dataclass(frozen=True, kw_only=True)
class Body:
    """What the controller pickles for each rank, so that the rank knows what to run."""

    exits: ClassVar[Exits] = "crash"
    """What it means if its process exits during the call."""
    scope: ClassVar[Literal["test", "call", "part of the call"]] = "call"
    """What it is of its test. A test may ask for several parts, and catch their failures."""
    is_a_program: ClassVar[bool] = False
    """Its process ends as Python ends a program, and nobody destroys its groups for it."""
    is_a_script: ClassVar[bool] = False
    session: BareSession | None = None
    """Set for an adopted test, whose ranks know nothing of the run's plugins and conftests."""
    only: Selection = Selection(())  # noqa: RUF009
    """What ranks collect that are started for it alone."""
    variables: Environment = ()
    """What its test has changed in the environment by the time it asks for ranks."""
    recording: Any = None
    """A `training.records.Request`, if its ranks are to record their training."""
    is_compared: bool = False
    """It gets the same seeds as its test's other launches that are."""
    is_from_a_fork_server: bool = False
    """Its real processes would be forks of one, and so share a hash seed."""

    test: TestKey
    """The collected test that it belongs to."""

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        """In the rank: the item whose phases to run, and the case whose group to make."""
        raise NotImplementedError


RETURNED = pytest.StashKey[bytes]()
"""Set by a body on its item, for the controller."""


@dataclass(frozen=True)
class MarkedTest(Body):
    """The body of a test with the `ranks` marker: the test itself, as the rank collected it."""

    scope = "test"
    wanted: fingerprints.Wanted | None
    shared_values: dict[str, bytes]

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        family = fingerprints.family_of(self.wanted, collected.session.config)
        named = collected.get(self.test) or (family[0] if family else collected.find(self.test))
        item = fingerprints.match(named, family, self.wanted)
        if self.shared_values:
            shared.receive(item, self.shared_values)
        return item, marker.case_of(item)
