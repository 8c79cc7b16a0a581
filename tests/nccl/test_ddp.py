from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import AbstractDistributedDataParallelTest


@requires_nccl
class TestDistributedDataParallel(AbstractDistributedDataParallelTest):
    backend = NCCL
