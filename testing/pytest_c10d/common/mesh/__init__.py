"""DeviceMesh, and DTensor and sharded training on top of it."""

from collections.abc import Sequence

import pytest

from ... import Backend, KnownFailure
from .construction import ConstructionTests
from .parallelism import ParallelismTests
from .sharding import ShardingTests


@pytest.mark.ranks(4, timeout=120)
@pytest.mark.c10d_needs("device_mesh", "subgroups")
class AbstractDeviceMeshTest(ParallelismTests, ConstructionTests, ShardingTests):
    """Subclass it as `Test...`, and set `backend`."""

    backend: Backend | str | None = None
    known_failures: Sequence[KnownFailure] = (
        KnownFailure(
            "AbstractDeviceMeshTest::test_mesh_from_group_wrong_order_refused",
            "torch's DeviceMesh.from_group does not compare several groups with the mesh",
            torch=("2.10", "2.13", "2.16"),
        ),
    )
