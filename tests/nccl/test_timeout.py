import pytest

from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import AbstractTimeoutTest


# By default the watchdog gives debug dumps a minute before it ends the process.
@pytest.mark.ranks(env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"})
@requires_nccl
class TestTimeout(AbstractTimeoutTest):
    backend = NCCL
