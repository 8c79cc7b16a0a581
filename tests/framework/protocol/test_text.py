"""How records are put into words."""

from pytest_c10d.protocol.reports import Exited
from pytest_c10d.protocol.text import name_ranks


def test_many_ranks_are_named_in_ranges():
    assert name_ranks([*range(10), 12, 14, 15]) == "ranks 0-9, 12, 14-15"


def test_windows_statuses_are_named():
    assert Exited(0xC0000005).describe() == "crashed with 0xC0000005 (access violation)"
