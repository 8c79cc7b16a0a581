"""The plan of variations, their names, and narrowing."""

import pytest

from pytest_c10d.protocol.variation import Variation, parse
from pytest_c10d.shake import plan
from pytest_c10d.shake.notes import Notes
from pytest_c10d.verdict import shaken


def names(notes):
    return " ".join(variation.name for variation in plan.variations(notes))


def test_the_plan_is_short_in_any_world():
    assert names(Notes(1)) == "seed-1 seed-2"
    assert names(Notes(2)) == "late-0 late-1 clock-0 clock-1 seed-1 seed-2"
    assert names(Notes(64)) == "late-0 late-32 late-63 clock-0 clock-63 seed-1 seed-2"


def test_holds_are_well_within_the_tests_shortest_timeout():
    notes = Notes(2, 0.5, {0: {"MainThread": None}, 1: dict.fromkeys(["b", "a"])})
    assert names(notes).startswith("late-0/125ms late-1/125ms thread-1@a/125ms thread-1@b/125ms")


@pytest.mark.parametrize(
    "variation",
    [
        Variation("late", 2, ("train.py:14",)),
        Variation("late", 0, ("start",), 0.125),
        Variation("thread", 1, ("Thread-1 (a+b)",)),
        Variation("clock", 3),
        Variation("seed", 1),
    ],
    ids=lambda variation: variation.name,
)
def test_a_name_gives_its_variation(variation):
    assert parse(variation.name) == variation


@pytest.mark.parametrize("name", ["late", "early-1", "thread-0", "clock-0@start", "plain-0"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ValueError, match=r"such as late-0|@NAME"):
        parse(name)


@pytest.mark.parametrize("culprits", ["a", "d", "g", "ag"])
def test_narrowing_finds_the_one_place_or_leaves_them_all(culprits):
    tried = []

    def fails(variation):
        tried.append(variation)
        return set(culprits) <= set(variation.where)

    narrowed = shaken.narrow(Variation("late", 1), list("abcdefg"), fails)
    assert narrowed.where == ((culprits,) if len(culprits) == 1 else ())
    assert len(tried) <= 6
