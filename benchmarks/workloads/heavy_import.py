import os

import pytest
from transformers import GPT2Config


@pytest.mark.ranks(2, isolation="process")
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_import(number):
    assert GPT2Config(n_layer=1).n_layer == 1
