import sys
import zlib

import pytest

from pytest_c10d import GLOO
from pytest_c10d.marks import known_failures
from pytest_c10d.marks.marker import CASE_PARAMETER

pytest_plugins = ["pytester"]
# Spawned ranks take seconds to start, so CI runs the other scenarios with forked ones only.
BOTH_STARTS = "test_a_hook_gets_what_it_would_have_got_from_one_process"
# The topics of the bases that send and receive, where the order of calls is most easily wrong.
ORDERED = ("point_to_point", "objects")
# The files that run the bases on gloo. CI takes each test's first case, and an eighth of the rest.
SAMPLED = tuple(f"tests/gloo/test_{name}.py" for name in ("comm", "ddp", "device_mesh"))
# Each further rank costs each of xdist's workers a fork server.
MOST_RANKS = 4
# These start first, so that no worker is left alone with one of them at the end.
SLOWEST = (
    *("test_installation.py", "test_host_device.py", "test_shake.py", "test_aftermath.py"),
    *("test_comm.py", "test_ddp.py", "test_torch_stores.py", "test_verdicts.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        function = item.nodeid.partition("[")[0]
        is_first = function not in seen
        seen.add(function)
        if _is_exhaustive(item, is_first):
            item.add_marker("exhaustive")
    items.sort(key=lambda item: item.path.name not in SLOWEST)


def _is_exhaustive(item, is_first_case):
    case = item.callspec.params.get(CASE_PARAMETER) if hasattr(item, "callspec") else None
    if case and case.size > MOST_RANKS:
        return True
    if item.path.name == "test_reference_backend.py":
        # What stays shows that the tests which gloo fails can be passed.
        return not known_failures.covering(item, GLOO)
    if item.nodeid.startswith(SAMPLED) and not is_first_case:
        return zlib.crc32(item.name.encode()) % 8 > 0 and not known_failures.covering(item, GLOO)
    if fault := getattr(item.cls, "only_test", None):
        # CI takes a third of the seeded faults.
        return zlib.crc32(fault.encode()) % 3 > 0
    if item.path.name == "test_under_nccl_rules.py":
        return item.function.__module__.rpartition(".")[2] not in ORDERED
    is_spawned = hasattr(item, "callspec") and item.callspec.params.get("start") == "spawn"
    return is_spawned and item.originalname != BOTH_STARTS and sys.platform == "linux"
