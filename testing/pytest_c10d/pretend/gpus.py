"""The pretend machine's GPUs: how many this process sees, and which is the current one."""

import itertools
import os
import sys
import threading
from typing import Any

import torch

from ..early.script import PRETEND
from ..protocol import pretence
from . import errors


class _Process:
    """The state that CUDA's driver would keep for this process."""

    def __init__(self) -> None:
        self.count = pretence.Machine.parse(os.environ[PRETEND]).gpus
        self.visible: tuple[int, ...] | None = None
        """The GPUs that the process sees, or None until it first uses a GPU.

        After that first use, changing `CUDA_VISIBLE_DEVICES` has no effect.
        """
        self.thread = threading.local()


_process = _Process()
if sys.platform != "win32":
    # A fork server's packages may have used a GPU, before its ranks have their variables.
    os.register_at_fork(after_in_child=lambda: setattr(_process, "visible", None))


def visible() -> tuple[int, ...]:
    """Returns the machine's number for each GPU that this process sees."""
    if _process.visible is not None:
        return _process.visible
    # A test may have cleared the environment.
    told = os.environ.get(PRETEND)
    count = pretence.Machine.parse(told).gpus if told else _process.count
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return tuple(range(count))
    # As with the driver, the list ends at the first entry that is no GPU.
    names = (name.strip() for name in listed.split(","))
    valid = itertools.takewhile(lambda name: name.isdecimal() and int(name) < count, names)
    return tuple(map(int, valid))


def is_initialized() -> bool:
    """Tells whether this process has used a GPU yet."""
    return _process.visible is not None


def current() -> int:
    """Returns the index of this thread's current GPU. A new thread starts on the first GPU."""
    return getattr(_process.thread, "index", 0)


def select(device: Any) -> None:
    """Makes a GPU this thread's current one. A negative index changes nothing."""
    __tracebackhide__ = True
    if not (isinstance(device, int) and device < 0):
        _process.thread.index = index_of(device)


def index_of(device: Any = None) -> int:
    """Returns the index of the GPU that a name, a number or a `torch.device` stands for.

    None stands for the current GPU. The call counts as a use of a GPU, and raises as CUDA would if
    there is no such GPU.
    """
    __tracebackhide__ = True
    if isinstance(device, (str, torch.device)):
        device = torch.device(device)
        if device.type != "cuda":
            raise errors.as_on_gpus(f"Expected a cuda device, but got: {device}", ValueError)
        device = device.index
    index = current() if device is None else int(getattr(device, "idx", device))
    seen = visible()
    if not seen:
        raise errors.as_on_gpus("No CUDA GPUs are available: CUDA_VISIBLE_DEVICES hides them all")
    _process.visible = seen
    if not 0 <= index < len(seen):
        has = "only cuda:0" if len(seen) == 1 else f"cuda:0 to cuda:{len(seen) - 1}"
        raise errors.as_on_gpus(
            f"CUDA error: invalid device ordinal: there is no cuda:{index}, since this process "
            f"sees {has}. Pick a GPU by LOCAL_RANK, and not by the global rank"
        )
    return index


def is_named_by(device: object) -> bool:
    """Tells whether an argument for a device means a GPU."""
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or getattr(device, "type", None) == "cuda"
