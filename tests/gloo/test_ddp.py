from pytest_c10d import GLOO, requires_gloo
from pytest_c10d.common import AbstractDistributedDataParallelTest


@requires_gloo
class TestDistributedDataParallel(AbstractDistributedDataParallelTest):
    backend = GLOO
