"""Every backend base on the reference backend, which has no known failure of its own."""

from c10d_reference import REFERENCE

from pytest_c10d import common


class TestComm(common.AbstractCommTest):
    backend = REFERENCE


class TestDistributedDataParallel(common.AbstractDistributedDataParallelTest):
    backend = REFERENCE


class TestDeviceMesh(common.AbstractDeviceMeshTest):
    backend = REFERENCE


class TestTimeout(common.AbstractTimeoutTest):
    backend = REFERENCE
