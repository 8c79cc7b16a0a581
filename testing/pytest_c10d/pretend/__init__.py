"""Pretend GPUs: code that is written for CUDA and NCCL runs on the CPU and on gloo.

Every tensor stays on the CPU. Its storage has a note of where it would be (`places`), which a
torch function mode hands on from operation to operation (`tensors`). The user's code and its
libraries are told of CUDA. torch's own code is told of the CPU, and so takes paths that work here
(`callers`). `interface` is the table of `torch.cuda`, `nccl` has the groups, and `torch_parts`
has the places where torch's own code is handed a GPU.

This folder uses torch's private API freely, since it stands in for a part of torch.
"""

import functools
import os

from ..watching.reaching import path_with_the_site


@functools.cache
def install() -> None:
    """Gives this process pretend GPUs for good, and the Pythons that it starts too."""
    import torch.distributed as dist

    from . import batch_norm, interface, tensors, torch_parts

    os.environ["PYTHONPATH"] = path_with_the_site(os.environ)
    interface.install()
    torch_parts.install()
    if dist.is_available():
        from . import distributed_parts, nccl

        nccl.install()
        distributed_parts.install()
        batch_norm.install()
    tensors.install()
