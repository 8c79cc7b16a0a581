"""Reads of other packages' local variables. tests/framework fails if a variable is renamed."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

Stack = Sequence[FrameType]
"""A thread's frames, from the thread's own function to the innermost call."""


def self_of(frame: FrameType) -> Any:
    """Returns the `self` of a method's frame, or None if the frame has no such variable."""
    return frame.f_locals.get("self")


def backend_asked_for(new_group: FrameType) -> object:
    """Returns the `backend` argument in a frame of torch's `new_group`."""
    return new_group.f_locals["backend"]


def group_asked_about(get_backend: FrameType) -> object:
    """Returns the group that a frame of torch's `get_backend` is looking up."""
    return get_backend.f_locals["pg"]


def fsdp_module(frames: Sequence[FrameType]) -> str | None:
    """Returns the name of the module that these frames of FSDP2 work for.

    The name is empty for the root module, and None if no frame is one of FSDP2's parameter groups.
    """
    groups = (one for one in frames if one.f_code.co_filename.endswith("_fsdp_param_group.py"))
    return next(
        (self_of(one)._module_fqn for one in groups if "self" in one.f_code.co_varnames[:1]), None
    )


def length_of_batch(batch_isend_irecv: FrameType) -> int:
    """Returns the number of operations in a frame of torch's `batch_isend_irecv`."""
    return len(batch_isend_irecv.f_locals["p2p_op_list"])


def _is_in(function: str) -> Callable[[Stack], bool]:
    """Returns a test of whether a thread's own function is in a direct call of `function`."""
    return lambda stack: len(stack) > 1 and stack[1].f_code.co_name == function


IDLE_TESTS: dict[tuple[str, str], Callable[[Stack], bool]] = {
    ("concurrent.futures.thread", "_worker"): (
        lambda stack: len(stack) == 1 and stack[0].f_locals["work_queue"].empty()
    ),
    ("concurrent.futures.process", "run"): lambda stack: not self_of(stack[0]).pending_work_items,
    # A pool's open jobs are in its cache, so this test speaks for the pool's other threads too.
    ("multiprocessing.pool", "_handle_results"): lambda stack: not stack[0].f_locals["cache"],
    ("multiprocessing.pool", "_handle_tasks"): lambda stack: True,
    ("multiprocessing.pool", "_handle_workers"): lambda stack: True,
    ("multiprocessing.pool", "worker"): lambda stack: len(stack) == 1,
    ("logging.handlers", "_monitor"): _is_in("dequeue"),
    ("loguru._handler", "_queued_writer"): _is_in("get"),
}
"""Tests of whether a worker thread has nothing to do and nothing queued.

The key is the module and the name of the thread's own function.
"""
