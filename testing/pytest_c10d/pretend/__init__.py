"""Pretend GPUs: code that is written for CUDA and NCCL runs on the CPU and on gloo.

Every tensor stays on the CPU. Its storage has a note of where the tensor would be (`places`), which
a torch function mode hands on from operation to operation (`tensors`). The user's code and its
libraries are told that there is CUDA. torch's own code is told that there is only the CPU, and so
takes paths that work here (`callers`).

`interface` replaces the names in `torch.cuda`. `nccl_groups` makes the groups that ask for NCCL,
and `nccl_calls` checks and runs their calls. `torch_parts` and `distributed_parts` patch the places
where torch's own code is handed a GPU.

This folder uses torch's private API freely, since it stands in for a part of torch.
"""

import functools
import os

from ..watching.reaching import path_with_the_site


@functools.cache
def install() -> None:
    """Gives pretend GPUs to this process for the rest of its life, and to the Pythons it starts."""
    import torch.distributed as dist

    from . import batch_norm, interface, tensors, torch_parts

    os.environ["PYTHONPATH"] = path_with_the_site(os.environ)
    interface.install()
    torch_parts.install()
    if dist.is_available():
        from . import distributed_parts, nccl_calls, nccl_groups

        nccl_groups.install()
        nccl_calls.install()
        distributed_parts.install()
        batch_norm.install()
    tensors.install()
