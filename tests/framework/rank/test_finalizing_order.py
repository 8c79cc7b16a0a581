"""A rank's quick exit finalizes each object before the objects that it holds."""

import random

import pytest

from pytest_c10d.rank.ending import holders_first

WAYS_TO_HOLD = (lambda part: part, lambda part: [part], lambda part: {"key": part})


class Holder:
    pass


@pytest.mark.parametrize("seed", range(5))
def test_a_holder_comes_before_what_it_holds_however_they_are_listed(seed):
    chance = random.Random(seed)
    objects = [Holder() for _ in range(20)]
    pairs = [sorted(chance.sample(range(20), 2)) for _ in range(30)]
    for holder, held in pairs:
        vars(objects[holder])[f"part_{held}"] = chance.choice(WAYS_TO_HOLD)(objects[held])
    order = holders_first(chance.sample(objects, 20))
    assert sorted(order, key=objects.index) == objects
    assert all(order.index(objects[holder]) < order.index(objects[held]) for holder, held in pairs)


def test_a_long_circle_is_ordered_from_its_first_object():
    objects = [Holder() for _ in range(5000)]
    for one, following in zip(objects, objects[1:] + objects[:1], strict=True):
        one.next = following
    assert holders_first(objects) == objects
