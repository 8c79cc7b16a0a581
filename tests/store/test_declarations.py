"""Mistakes in a subclass of AbstractStoreTest."""

import pytest

from pytest_c10d.common import AbstractStoreTest


@pytest.mark.parametrize(
    ("unsupported", "message"),
    [
        (["queue"], "unknown store feature 'queue'; did you mean 'queues'"),
        (["telepathy"], "choose from append, barrier"),
        ("queues", "must be a list of names"),
        (None, "must be a list of names"),
    ],
)
def test_bad_list_of_features_is_refused(unsupported, message):
    with pytest.raises(ValueError, match=f"TestMine.unsupported.*{message}"):
        type("TestMine", (AbstractStoreTest,), {"unsupported": unsupported})
