"""The body of a test, which tells a rank what to run, and the lookup of tests in a rank."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import pytest

from ..errors import Misuse
from ..protocol.orders import BareSession, Environment, Exits, Selection, TestKey
from . import fingerprints, marker, shared
from .identity import MADE_OF, key_of, place_of

if TYPE_CHECKING:
    from ..training.records import Request


@dataclass
class CollectedTests:
    """The tests that a rank's process has collected."""

    session: pytest.Session
    problems: dict[str, str] = field(default_factory=dict)
    """The reports of collectors that failed or skipped, by node id."""
    _items: dict[TestKey, pytest.Item] = field(default_factory=dict)

    def add(self, item: pytest.Item) -> None:
        self._items[_within_file(key_of(item))] = item

    def get(self, test: TestKey) -> pytest.Item | None:
        """Returns the collected test that has this key, or None."""
        return self._items.get(_within_file(test))

    def find(self, test: TestKey) -> pytest.Item:
        """Returns the collected test that has this key, or raises `Misuse` if it is missing."""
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
    """Returns a test's key without the path at the start of its node id.

    For a file outside the root folder, that path depends on the paths that were collected.
    """
    return test[0], test[1].partition("::")[2]


def shared_collector(item: pytest.Item, other: TestKey) -> object:
    """Returns the innermost class, module or folder that holds both tests, or else the session."""
    path = Path(os.path.normpath(item.config.rootpath / other[0]))
    for node in reversed(item.listchain()[1:-1]):
        classes = node.nodeid.split("::")[1:]
        if path.is_relative_to(node.path) and other[1].split("::")[1:][: len(classes)] == classes:
            return node
    return item.session


def names_of(items: Iterable[pytest.Item]) -> dict[tuple[str, str], set[str]] | None:
    """Returns the `Selection.names` that a rank must collect to have these tests.

    None means that the names are not known, so the rank must collect all of them.
    """
    names: dict[tuple[str, str], set[str]] = {}
    for node in {node for item in items for node in item.listchain()}:
        if isinstance(node.parent, pytest.Module | pytest.Class):
            name = node.stash.get(MADE_OF, node.name)
            if not hasattr(node.parent.obj, name):
                # A plugin has made this node, and which attribute it came from is unknown.
                return None
            names.setdefault(place_of(node.parent), set()).add(name)
    return names


def selection_of(item: pytest.Function) -> Selection:
    """Returns the smallest selection that a rank must collect to have this test."""
    return Selection(key_of(item)[:1], names_of([item]) or None)


@dataclass(frozen=True, kw_only=True)
class Body:
    """A description of the code that a rank is to run. The controller pickles it for each rank."""

    exits: ClassVar[Exits] = "crash"
    """The meaning of an exit of the rank's process during the call."""
    scope: ClassVar[Literal["test", "call", "part of the call"]] = "call"
    """The part of its test that the body makes up.

    A test may launch several bodies that are each "part of the call", and catch their failures.
    """
    is_a_program: ClassVar[bool] = False
    """Whether the process ends as Python ends a program, with nobody destroying its groups."""
    is_a_script: ClassVar[bool] = False
    """Whether each rank is a new interpreter that runs a script, and no pytest run."""
    session: BareSession | None = None
    """The pytest run that the ranks of an adopted test make, or None for other tests.

    Those ranks know nothing of the run's plugins and conftests.
    """
    only: Selection = Selection(())  # noqa: RUF009
    """The tests that a rank collects if it is started for this body alone."""
    variables: Environment = ()
    """The changes that the test has made to the environment by the time it asks for ranks."""
    recording: "Request | None" = None
    """The request to record the ranks' training, or None if they record nothing."""
    is_compared: bool = False
    """Whether the launch is part of a comparison. A test's compared launches get the same seeds."""
    is_from_a_fork_server: bool = False
    """Whether a real launch would fork the ranks from one server, so that they share a hash seed.
    """

    test: TestKey
    """The collected test that the body belongs to."""

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        """Returns, in a rank, the item whose phases to run and the case whose group to make."""
        raise NotImplementedError


RETURNED = pytest.StashKey[bytes]()
"""The pickled result of a body, which the body leaves on its item for the controller."""


@dataclass(frozen=True)
class MarkedTest(Body):
    """The body of a test with the `ranks` marker: the test itself, as the rank collected it."""

    scope = "test"
    wanted: fingerprints.Wanted | None
    """The controller's parameters of the test, or None if the test has no fingerprint."""
    shared_values: dict[str, bytes]
    """The pickled value of each shared fixture that the test needs, by name."""

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        family = fingerprints.family_of(self.wanted, collected.session.config)
        named = collected.get(self.test)
        if not named:
            named = family[0] if family else collected.find(self.test)
        item = fingerprints.match(named, family, self.wanted)
        if self.shared_values:
            shared.receive(item, self.shared_values)
        return item, marker.case_of(item)
