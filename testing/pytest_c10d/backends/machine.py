"""What this machine and its torch build can run, found without initialising a device."""

import functools
import json
import subprocess
import sys

from ..errors import StartError

_PROBE_SECONDS = 300
_NAME_DEVICES = """
import json, sys, torch
kind = sys.argv[1]
if kind == "gpu":
    kind = getattr(torch.accelerator.current_accelerator(), "type", "none")
    kind = "none" if kind == "mps" else kind
module = getattr(torch, kind, None)
count = module.device_count() if module is not None and module.is_available() else 0
describe = getattr(module, "get_device_properties", lambda index: None)
names = [str(getattr(describe(index), "uuid", "")) for index in range(count)]
if len(set(filter(None, names))) < count:
    names = [f"{kind}-{index}" for index in range(count)]
print(json.dumps(names))
"""


def torch_version() -> str:
    import torch

    return str(torch.__version__)


def has_distributed() -> bool:
    import torch.distributed as dist

    return dist.is_available()


def is_built_in(backend: str) -> bool:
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
    """A name for each visible device of a type, the same in every process on the machine.

    "gpu" is whichever accelerator torch has, but for Apple's, which no backend can use.
    """
    import torch

    if device_type == "cuda" and not torch.backends.cuda.is_built():
        return ()
    # Asking in this process would initialise the driver, which a later fork cannot survive.
    command = [sys.executable, "-c", _NAME_DEVICES, device_type]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise StartError(f"counting {device_type} devices took over {_PROBE_SECONDS} s") from None
    if probe.returncode != 0:
        raise StartError(f"counting {device_type} devices failed:\n{probe.stderr}")
    return tuple(json.loads(probe.stdout.splitlines()[-1]))
