import sys
import zlib

import pytest

from pytest_c10d import GLOO, gc_pause
from pytest_c10d.marks import known_failures

pytest_plugins = ["pytester"]
# Spawned ranks take seconds to start, so CI runs the other scenarios with forked ones only.
BOTH_STARTS = "test_a_hook_gets_what_it_would_have_got_from_one_process"
# The topics of the bases that send and receive, where the order of calls is most easily wrong.
ORDERED = ("point_to_point", "objects")
# These run one body on a grid of values. CI takes a fixed quarter of the grid.
SWEEPS = (
    *("test_dtype", "test_collective", "test_reduce_op", "test_reduce_op_counts_every_rank"),
    *("test_generated_program", "test_long_sequence"),
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Thousands of items would otherwise slow down each later collection of garbage."""
    has_paused = gc_pause.pause()
    try:
        return (yield)
    finally:
        gc_pause.freeze_and_resume(has_paused)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_exhaustive(item):
            item.add_marker("exhaustive")


def _is_exhaustive(item):
    if item.path.name == "test_reference_backend.py":
        # What stays shows that the tests which gloo fails can be passed.
        return not known_failures.covering(item, GLOO)
    if item.nodeid.startswith("tests/gloo/") and item.originalname in SWEEPS:
        return zlib.crc32(item.name.encode()) % 4 > 0 and not known_failures.covering(item, GLOO)
    if item.path.name == "test_under_nccl_rules.py":
        return item.function.__module__.rpartition(".")[2] not in ORDERED
    is_spawned = hasattr(item, "callspec") and item.callspec.params.get("start") == "spawn"
    return is_spawned and item.originalname != BOTH_STARTS and sys.platform == "linux"
