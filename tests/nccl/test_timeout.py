from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import AbstractTimeoutTest


@requires_nccl
class TestTimeout(AbstractTimeoutTest):
    backend = NCCL
