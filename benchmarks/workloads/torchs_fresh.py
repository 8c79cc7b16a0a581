import pytest
import torch.distributed as dist
from torch.testing._internal import common_distributed
from work import BODY, COUNT, SIZE


@pytest.mark.usefixtures("tmp_path")
class TestFresh(common_distributed.MultiProcessTestCase):
    world_size = SIZE

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def join_and_work(self):
        store = dist.FileStore(self.file_name, SIZE)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=SIZE)
        BODY(self.rank)


for number in range(COUNT):
    setattr(TestFresh, f"test_{number}", TestFresh.join_and_work)
