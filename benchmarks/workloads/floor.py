"""No harness: fork, make the group, all_reduce, destroy it, exit. Prints a round's seconds."""

import gc
import os
import sys
import time

import torch.distributed as dist
from work import BODY, COUNT, SIZE

gc.freeze()
begun = time.perf_counter()
for number in range(COUNT):
    for rank in range(SIZE):
        if os.fork() == 0:
            store = dist.FileStore(os.path.join(sys.argv[1], f"floor-{number}"), SIZE)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE)
            BODY(rank)
            # Or a rank could leave while its peer is still reading.
            dist.barrier()
            dist.destroy_process_group()
            os._exit(0)
    assert all(os.wait()[1] == 0 for _ in range(SIZE))
print((time.perf_counter() - begun) / COUNT)
