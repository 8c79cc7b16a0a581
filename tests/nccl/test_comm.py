from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import AbstractCommTest


@requires_nccl
class TestComm(AbstractCommTest):
    backend = NCCL
