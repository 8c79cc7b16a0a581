"""The start-up test that `cli/preflight.py` runs before a command's other tests."""

import pytest


# The first size that the backend and the machine allow is the only one that is run.
@pytest.mark.ranks(2, 1, 3, 4)
def test_backend_starts() -> None:
    """The backend can be set up, and its process group can be made and destroyed.

    The body is empty, because the runner takes those steps around every test.
    """
