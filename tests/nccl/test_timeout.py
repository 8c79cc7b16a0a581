import pytest

from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import AbstractTimeoutTest


@requires_nccl
# A dump of the Flight Recorder would hold up the errors whose time these tests take.
@pytest.mark.ranks(env={"TORCH_FR_BUFFER_SIZE": "0"})
class TestTimeout(AbstractTimeoutTest):
    backend = NCCL
