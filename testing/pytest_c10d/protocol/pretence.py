"""What a process with pretend GPUs is told, and the errors which show that it needs a real GPU."""

import re
from typing import NamedTuple

CANNOT = "pretend GPUs cannot run"
GPUS_OF_A_WHOLE_MACHINE = 8
"""How many GPUs a program gets if it starts its own ranks, whose number the runner cannot know."""

_ERROR = r"(?:Error|Exception): .*?"
WANT_OF_A_GPU = (
    r"not compiled with CUDA|doesn't have NCCL built in|Found no NVIDIA driver|_cuda_setDevice"
    r"|no GPUs found|No CUDA GPUs are available$|Cannot access accelerator device"
    r"|not linked with support for cuda|CUDA driver version is insufficient"
)
_GPU_LIBRARIES = r"triton|flash_attn\w*|apex|xformers|transformer_engine|cupy|pynvml|\w+_cuda"
_BEYOND_PRETENCE = (
    rf"{CANNOT}|No module named '(?:{_GPU_LIBRARIES})\b|libcuda|CUDA_HOME|0 active drivers"
    r"|must be a CUDA tensor|is_cuda\(\)|with arguments from the '(?:CPU|CUDA)' backend"
    r"|no kernel registered|for_cpu\S* does not have a sharding"
    r"|_cpu\w*\"? not implemented for|ATen_cuda"
    r"|'torch._C' has no attribute '_cuda"
)


class Machine(NamedTuple):
    """A machine with pretend GPUs."""

    gpus: int
    refusals: str
    """The file that gets a line for each thing that could not be pretended."""

    def __str__(self) -> str:
        return f"{self.gpus} {self.refusals}"

    @classmethod
    def parse(cls, text: str) -> "Machine":
        """Returns the machine that `str` has turned into this text."""
        gpus, _, refusals = text.partition(" ")
        return cls(int(gpus or 0), refusals)


def is_for_want_of_a_gpu(failure: str) -> bool:
    """Tells whether a failure's text has one of torch's errors for a missing GPU or NCCL."""
    return bool(re.search(f"{_ERROR}(?:{WANT_OF_A_GPU})", failure, re.MULTILINE))


def limit_behind(failure: str) -> str | None:
    """Returns the error in a failure's text which shows that a real GPU is needed, or None."""
    pattern = rf"\w*{_ERROR}(?:{WANT_OF_A_GPU}|{_BEYOND_PRETENCE}).*"
    found = re.search(pattern, failure, re.MULTILINE)
    return found[0] if found else None
