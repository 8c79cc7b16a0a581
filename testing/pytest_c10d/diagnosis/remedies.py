"""Names the purposes of torch's own calls, and says what to do when only some ranks make them."""

import ast
import linecache
import re
from collections.abc import Iterable, Mapping

from ..protocol.trace import Line, Purpose, TracedCall
from .findings import History

NAMES: dict[Purpose, str] = {
    "gradients": "DDP's gradient reduction",
    "buckets": "DDP's broadcast of its buckets",
    "buffers": "DDP's buffer broadcast",
    "evaluation": "the broadcast in DDP's forward",
    "wrapping": "DDP's constructor",
    "fsdp": "FSDP",
    "dtensor": "a DTensor redistribution",
    "full tensor": "DTensor's full_tensor",
    "state dict": "the gathering of a state dict",
    "async save": "async_save",
    "functional": "a functional collective",
}
_STEPS = "under DDP every rank must take the same number of steps, or use join()"
_STRAY_BARRIER = "every rank must call a barrier, so move it out of the block that only some run"
_RANK = re.compile(r"rank|master|main_process|is_main|primary|global_zero", re.IGNORECASE)
_LONE_FORWARD = (
    "a DDP forward broadcasts the module's buffers, so every rank must run it; on one rank alone, "
    "call model.module"
)
# The first remedy that fits is used. The order matters, since a gather or a forward pass on one
# rank often meets the other ranks' next training step.
_REMEDIES: dict[Purpose, str] = {
    "state dict": "every rank must take part in a state dict, even if only one keeps or saves it",
    "async save": "every rank must call async_save",
    "full tensor": "full_tensor() gathers from all ranks, so each must call it, even if only one "
    "uses the result",
    "wrapping": "every rank must wrap the same model in DDP",
    "evaluation": _LONE_FORWARD,
    "buffers": _STEPS,
    "buckets": _STEPS,
    "gradients": _STEPS,
    "fsdp": "under FSDP every rank must run the same forwards and backwards",
    "dtensor": "every rank of a mesh must run the same operations on a DTensor",
}


def for_calls(calls: Mapping[int, TracedCall | None], absent: Iterable[int], past: History) -> str:
    """Returns a clause of advice to end a headline with, or "" if there is no advice.

    The `absent` ranks made none of the `calls`.
    """
    made = {rank: call for rank, call in calls.items() if call}
    others = {*absent, *calls}
    purposes = set()
    for purpose, line in {(call.purpose, call.line) for call in made.values() if call.purpose}:
        without = [rank for rank in others if rank not in made or made[rank].purpose != purpose]
        # A forward in the training loop is one that the others have run too.
        is_lone = not any(line in past.forward_lines[rank] for rank in without)
        if without or purpose == "wrapping":
            purposes.add("evaluation" if purpose == "buffers" and is_lone else purpose)
    remedy = next((text for purpose, text in _REMEDIES.items() if purpose in purposes), "")
    barrier = next((one for one in made.values() if one.op == "barrier" and not one.purpose), None)
    if barrier and remedy and _is_for_some_ranks(barrier.line):
        remedy = _STRAY_BARRIER
    elif barrier and remedy == _STEPS:
        # The barrier may not be at fault: a rank that has run out of data also comes to it early.
        remedy = f"every rank must call the barrier, and {_STEPS}"
    return remedy and f"; {remedy}"


def _is_for_some_ranks(line: Line) -> bool:
    """Tells whether a line is inside an `if` whose condition seems to test the rank."""
    try:
        tree = ast.parse("".join(linecache.getlines(line[0])))
    except (SyntaxError, ValueError):
        return False
    return any(
        node.lineno <= line[1] <= (node.end_lineno or 0) and _RANK.search(ast.unparse(node.test))
        for node in ast.walk(tree)
        if isinstance(node, ast.If)
    )


def for_threads(calls: Iterable[TracedCall]) -> str:
    """Returns the advice for threads that share a group, and so mix their calls at random."""
    if any(call.purpose == "async save" for call in calls):
        return 'give async_save a process_group of its own, such as new_group(backend="gloo")'
    return "give each thread a group of its own"
