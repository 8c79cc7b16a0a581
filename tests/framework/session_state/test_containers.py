"""What is read off one copy of a container, and made to another, leaves the two equal."""

import collections
import copy
import random

import pytest

from pytest_c10d.session_state import containers

EDITS = {
    list: [
        lambda it, word: it.append(word),
        lambda it, word: it.remove(word) if word in it else None,
    ],
    set: [set.add, set.discard],
    dict: [
        lambda it, word: it.update({word: word * 2}),
        lambda it, word: it.update({word: len(it)}),
        lambda it, word: it.pop(word, None),
    ],
    collections.Counter: [lambda it, word: it.update([word])],
}


@pytest.mark.parametrize("kind", EDITS, ids=lambda kind: kind.__name__)
def test_changes_carry_over(kind):
    for seed in range(300):
        chance, theirs = random.Random(seed), kind()
        for _ in range(3):
            ours, before = copy.copy(theirs), containers.contents(theirs)
            for _ in range(chance.randint(0, 6)):
                chance.choice(EDITS[kind])(theirs, chance.choice("abcd"))
            for change in containers.changes((), before, theirs):
                containers.apply(change, ours)
            assert sorted(ours) == sorted(theirs) and (kind is list or ours == theirs), seed


def test_a_counter_of_a_fresh_rank_adds_to_what_earlier_ones_counted():
    ours = {"leaks": 5}
    [change] = containers.changes((), {"leaks": 0}, {"leaks": 2})
    containers.apply(change, ours)
    assert ours == {"leaks": 7}
