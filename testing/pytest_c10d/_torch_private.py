"""The runner's uses of torch's private API. tests/framework/test_private_api.py checks each."""

import pickle
from collections.abc import Callable
from typing import Any

GROUP_MAKER = "_new_process_group_helper"
"""In `distributed_c10d`: every rank calls it for every group, the default one included."""


def sequence_number(group: Any) -> int | None:
    """How many calls the backend has had on this group, from Python or C++, if it counts them."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError, NotImplementedError):
        return None


def group_timeout(group: Any) -> float | None:
    """The group's timeout as it is now, in seconds, if its backend tells."""
    try:
        backends = [group._get_backend(device) for device in group._device_types]
        return min(float(backend.options._timeout.total_seconds()) for backend in backends)
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return None


def unfinished_collectives() -> list[tuple[str, int, str]]:
    """From the Flight Recorder, oldest first: group name, sequence number, operation."""
    import torch

    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    # Without stack frames, whose first dump imports for seconds.
    entries = pickle.loads(dump(True, False, False)).get("entries", []) if dump else []
    return [
        (entry["process_group"][0], entry["collective_seq_id"], entry["profiling_name"])
        for entry in entries
        if not entry["retired"] and not entry["is_p2p"]
    ]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a function and what it calls, without importing dynamo."""
    import torch

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
