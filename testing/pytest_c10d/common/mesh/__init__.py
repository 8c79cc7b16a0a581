"""The conformance tests of DeviceMesh, and of DTensor and sharded training on top of it."""

from collections.abc import Sequence

import pytest

from ... import Backend, KnownFailure
from .construction import ConstructionTests
from .parallelism import ParallelismTests
from .sharding import ShardingTests


@pytest.mark.ranks(4, timeout=120)
@pytest.mark.c10d_needs("device_mesh", "subgroups")
class AbstractDeviceMeshTest(ParallelismTests, ConstructionTests, ShardingTests):
    """The tests of `DeviceMesh`, DTensor, and sharded and parallel training on a backend.

    They cover `DeviceMesh.from_group`, slices of a mesh, DTensor's placements, hybrid sharded
    training, pipelines, tensor parallelism and checkpoints, on 1 to 8 ranks. To run them, write a
    subclass whose name starts with `Test`, and set its `backend`.
    """

    backend: Backend | str | None = None
    """The backend to test, as a `Backend` or a name. With None, `--c10d-backend` chooses it."""
    known_failures: Sequence[KnownFailure] = (
        KnownFailure(
            "AbstractDeviceMeshTest::test_mesh_from_group_wrong_order_refused",
            "torch's DeviceMesh.from_group does not compare several groups with the mesh",
            torch=("2.10", "2.13", "2.16"),
        ),
    )
    """The tests that are expected to fail. This base lists the defects of torch itself.

    A subclass's list adds to this list and to the backend's.
    """
