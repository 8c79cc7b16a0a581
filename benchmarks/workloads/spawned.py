"""Tests that start their own ranks, as many projects' do."""

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from work import BODY, COUNT, SIZE


def worker(rank, file):
    dist.init_process_group("gloo", store=dist.FileStore(file, SIZE), rank=rank, world_size=SIZE)
    BODY(rank)
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(COUNT))
def test(tmp_path, number):
    mp.spawn(worker, (str(tmp_path / "store"),), nprocs=SIZE)
