"""The preflight's test."""

import pytest


# The first size that the backend and the machine allow is the only one that is run.
@pytest.mark.ranks(2, 1, 3, 4)
def test_backend_starts() -> None:
    """The runner sets the backend up and makes its group before this, and destroys it after."""
