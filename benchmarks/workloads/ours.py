import pytest
from work import BODY, COUNT, SIZE


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("number", range(COUNT))
def test(world, tmp_path, number):
    BODY(world.rank)
