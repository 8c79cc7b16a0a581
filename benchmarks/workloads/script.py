import torch
import torch.distributed as dist

dist.init_process_group("gloo")
tensor = torch.ones(4)
dist.all_reduce(tensor)
assert tensor.tolist() == [2.0] * 4
dist.destroy_process_group()
