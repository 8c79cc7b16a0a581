"""Works out what torch made a call for, from torch's frames on the stack."""

from collections.abc import Sequence
from types import FrameType

from .._compat.frames import self_of
from ..protocol.trace import Purpose

_DDP = "torch.nn.parallel.distributed"
# Each entry has a prefix of a module's name, a function's name (None for any), and the purpose.
# The first entry that fits any frame wins.
_ANYWHERE: tuple[tuple[str, str | None, Purpose], ...] = (
    ("torch.distributed.checkpoint._async", None, "async save"),
    ("torch.distributed.checkpoint", None, "state dict"),
    ("torch.distributed._state_dict_utils", None, "state dict"),
    ("torch.distributed.fsdp", "optim_state_dict", "state dict"),
    ("torch.distributed.optim", "consolidate_state_dict", "state dict"),
    ("torch.nn.modules.module", "state_dict", "state dict"),
    ("torch.distributed.tensor", "full_tensor", "full tensor"),
    ("torch.distributed.fsdp", None, "fsdp"),
    ("torch.distributed.tensor", None, "dtensor"),
    ("torch.distributed.algorithms.ddp_comm_hooks", None, "gradients"),
    (_DDP, "__init__", "wrapping"),
    (_DDP, "_sync_buffers", "buffers"),
)
# These functions count only as the innermost frame, where they have called into C++ themselves.
_INNERMOST: dict[str, Purpose] = {"_engine_run_backward": "gradients", "_pre_forward": "buckets"}


def of(frames: Sequence[FrameType]) -> Purpose | None:
    """Returns what torch made a call for, or None if no purpose is known.

    `frames` are the frames between the call and the user's line, the innermost first.
    """
    named = [(str(one.f_globals.get("__name__")), one.f_code.co_name) for one in frames]
    fitting = (
        purpose
        for start, wanted, purpose in _ANYWHERE
        for module, function in named
        if module.startswith(start) and wanted in (None, function)
    )
    found = next(fitting, None)
    if found is None and named and named[0][0] in (_DDP, "torch.autograd.graph"):
        found = _INNERMOST.get(named[0][1])
    if found in ("buffers", "buckets"):
        # torch.compile may have rewritten the frame.
        model = getattr(self_of(frames[0]), "module", None)
        if not getattr(model, "training", True):
            return "evaluation"
    return found
