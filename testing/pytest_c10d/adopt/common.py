"""The placeholder backend and the stash keys that all kinds of adopted tests share."""

import pytest

from ..backends.backend import Backend

NO_BACKEND = Backend("adopted", backend="gloo")
"""The placeholder backend of an adopted test that makes its own process groups."""
WHY_NOT_ADOPTED = pytest.StashKey[str]()
"""The key of the reason why an item was not adopted. The reason is empty if it was adopted."""
IS_WATCHED = pytest.StashKey[bool]()
"""The key that is set on an item whose processes were watched."""
WHY_UNCHECKED = pytest.StashKey[str]()
"""The key of the reason why some of an item's processes could not be watched."""
