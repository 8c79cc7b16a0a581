from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import AbstractDeviceMeshTest


@requires_nccl
class TestDeviceMesh(AbstractDeviceMeshTest):
    backend = NCCL
