from torch.testing._internal import common_distributed
from work import BODY, COUNT, SIZE


class TestShared(common_distributed.MultiProcContinuousTest):
    world_size = SIZE

    @classmethod
    def backend_str(cls):
        return "gloo"

    def work(self):
        BODY(self.rank)


for number in range(COUNT):
    setattr(TestShared, f"test_{number}", TestShared.work)
