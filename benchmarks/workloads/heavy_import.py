import os

import pytest

if os.environ["WHERE"] == "top":
    from transformers import GPT2Config  # noqa: F401


@pytest.mark.ranks(2)
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_import(number):
    from transformers import GPT2Config as Config

    assert Config(n_layer=1).n_layer == 1
