"""Finds whose code has made a call: torch's own is told of the CPU, and other code of CUDA."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..tracing import lines

# These functions only pass a call on. `told` is the wrapper with which NCCL's rules watch a
# tensor's readers.
_PASSING_ON = ("__torch_function__", "handle_torch_function", "told")
_TOLD_OF_THE_CPU = ("torch", "pytest_c10d", "triton")
# These parts of the packages above act as a user's code does, so they are told of CUDA.
_BUT_FOR = (
    "torch.testing",
    "torch.nn.modules.batchnorm",
    "torch.distributed.run",
    "pytest_c10d.common",
    "pytest_c10d.cli.suites",
)
_BUT_FOR_FUNCTIONS = (
    "init_process_group",
    "is_backend_available",
    "get_default_device",
    "_check_comm_hook",
)


def _caller() -> FrameType:
    """Returns the nearest frame outside this folder that does more than pass the call on."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__package__") == __package__ or frame.f_code.co_name in _PASSING_ON
    ):
        frame = frame.f_back
    return frame


def module() -> str:
    """Returns the name of the module whose code has made the current call."""
    return str(_caller().f_globals.get("__name__"))


def sees_cuda() -> bool:
    """Tells whether the code that has made the current call is to be told of CUDA."""
    frame = _caller()
    name = frame.f_globals.get("__name__")
    return not _is_told_of_the_cpu(name) or frame.f_code.co_name in _BUT_FOR_FUNCTIONS


@functools.cache
def _is_told_of_the_cpu(name: object) -> bool:
    text = str(name)
    return text.partition(".")[0] in _TOLD_OF_THE_CPU and not text.startswith(_BUT_FOR)


def answering(with_cuda: Callable[..., Any], for_torch: object) -> Callable[..., Any]:
    """Returns a function that gives torch's own code `for_torch`, and else calls `with_cuda`."""

    def answer(*args: Any, **kwargs: Any) -> Any:
        return with_cuda(*args, **kwargs) if sees_cuda() else for_torch

    return answer


def is_the_runner() -> bool:
    """Tells whether the current call is made for this package, and not for the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and lines.owner_of(frame.f_code.co_filename) not in ("user", "runner"):
        frame = frame.f_back
    return frame is not None and lines.owner_of(frame.f_code.co_filename) == "runner"
