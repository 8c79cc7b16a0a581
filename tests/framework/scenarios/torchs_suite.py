"""The suite in torch's wheel, unedited. It reads BACKEND and WORLD_SIZE as it is imported."""

from torch.testing._internal.distributed import distributed_test as suite


class TestTorchsSuite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
