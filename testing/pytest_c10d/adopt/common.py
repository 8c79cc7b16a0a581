"""What all kinds of adopted tests share."""

import pytest

from ..backends.backend import Backend

NO_BACKEND = Backend("adopted", backend="gloo")
"""The test makes its own groups."""
WHY_NOT_ADOPTED = pytest.StashKey[str]()
"""On an item. Empty if it was adopted."""
IS_WATCHED = pytest.StashKey[bool]()
WHY_UNCHECKED = pytest.StashKey[str]()
"""On an item, some of whose processes could not be watched."""
