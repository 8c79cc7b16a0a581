import pytest
from work import BODY, COUNT, SIZE


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("number", range(COUNT))
def test(world, number):
    BODY(world.rank)
