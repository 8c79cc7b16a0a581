import os

import pytest


@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_script(run_ranks, number):
    run_ranks.script(2, "script.py")
