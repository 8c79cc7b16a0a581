"""Finds out what this machine and its build of torch can run, without initialising a device."""

import contextlib
import functools
import importlib
import json
import subprocess
import sys
from importlib import metadata
from typing import Any

from ..errors import StartError
from .known_failure import release_of

_PROBE_SECONDS = 300
_NAME_DEVICES = """
import json, sys, torch
kind = sys.argv[1]
if kind == "gpu":
    kind = getattr(torch.accelerator.current_accelerator(), "type", "none")
    kind = "none" if kind == "mps" else kind
module = getattr(torch, kind, None)
count = 0
if module is not None and module.is_available():
    # Until then ROCm's count ignores one of its two filters (pytorch/pytorch#140398).
    getattr(module, "init", lambda: None)()
    count = module.device_count()
describe = getattr(module, "get_device_properties", lambda index: None)
names = [str(getattr(describe(index), "uuid", "")) for index in range(count)]
if len(set(filter(None, names))) < count:
    names = [f"{kind}-{index}" for index in range(count)]
print(json.dumps(names))
"""
_OLDEST_ARCHITECTURE = """
import torch
majors = (torch.cuda.get_device_capability(index)[0] for index in range(torch.cuda.device_count()))
print(min(majors, default=0))
"""


def torch_version() -> str:
    """Returns torch's version.

    Unless torch is loaded, the version comes from its metadata, since importing it takes seconds.
    """
    with contextlib.suppress(metadata.PackageNotFoundError):
        if "torch" not in sys.modules:
            return metadata.version("torch")
    return str(importlib.import_module("torch").__version__)


def release() -> tuple[int, int]:
    """Returns torch's release, such as (2, 15). A nightly build counts as its release."""
    return release_of(torch_version())


def splits_on_a_cpu() -> bool:
    """Tells whether `split_group` works without an accelerator. It was not tried on 2.15."""
    return release() >= (2, 16)


def has_distributed() -> bool:
    import torch.distributed as dist

    return dist.is_available()


def is_built_in(backend: str) -> bool:
    """Tells whether torch reports that this backend is available."""
    import torch.distributed as dist

    return dist.is_available() and dist.is_backend_available(backend)


def is_rocm() -> bool:
    import torch

    return torch.version.hip is not None


def nccl_version() -> tuple[int, ...]:
    import torch.cuda.nccl

    return tuple(part for part in torch.cuda.nccl.version() if isinstance(part, int))


def device_count(device_type: str = "gpu") -> int:
    return len(devices(device_type))


@functools.cache
def devices(device_type: str = "gpu") -> tuple[str, ...]:
    """Returns a name for each visible device of a type, the same in every process on the machine.

    The type "gpu" stands for whichever accelerator torch has, except Apple's, which no backend can
    use.
    """
    import torch

    if device_type == "cuda" and not torch.backends.cuda.is_built():
        return ()
    return tuple(_ask(f"counting {device_type} devices", _NAME_DEVICES, device_type))


@functools.cache
def has_only_sm90_or_later() -> bool:
    """Tells whether there are NVIDIA GPUs, and all have compute capability 9.0 or later.

    A process that has initialised CUDA looks only at its current device.
    """
    import torch

    if torch.cuda.is_initialized():
        # A rank has the driver already, and two more interpreters would use up its deadline.
        return not is_rocm() and torch.cuda.get_device_capability()[0] >= 9
    if is_rocm() or not devices("cuda"):
        return False
    return bool(_ask("reading the GPUs' architecture", _OLDEST_ARCHITECTURE) >= 9)


def _ask(what: str, script: str, *args: str) -> Any:
    """Runs a script in a new interpreter, and returns the JSON value of its last line of output."""
    # Asking in this process would initialise the driver, which a later fork cannot survive.
    command = [sys.executable, "-c", script, *args]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise StartError(f"{what} took over {_PROBE_SECONDS} s") from None
    if probe.returncode != 0:
        raise StartError(f"{what} failed:\n{probe.stderr}")
    return json.loads(probe.stdout.splitlines()[-1])
