"""What torch's own calls are for, and what to do when only some ranks make them."""

from collections.abc import Iterable, Mapping

from ..protocol.trace import Call, Purpose
from .ledger import Ledger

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
_LONE_FORWARD = (
    "a DDP forward broadcasts the module's buffers, so every rank must run it; on one rank alone, "
    "call model.module"
)
# The first that fits wins: a gather or a forward on one rank often meets the others' next step.
_ADVICE: dict[Purpose, str] = {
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


def on(calls: Mapping[int, Call | None], absent: Iterable[int], ledger: Ledger) -> str:
    """A clause to end a headline with. `absent` ranks made none of the `calls`."""
    made = {rank: call for rank, call in calls.items() if call}
    others = {*absent, *calls}
    purposes = set()
    for call in made.values():
        without = [r for r in others if r not in made or made[r].purpose != call.purpose]
        # A forward in the training loop is one that the others have run too.
        is_lone = not any(call.line in ledger.forward_lines[rank] for rank in without)
        if without or call.purpose == "wrapping":
            purposes.add("evaluation" if call.purpose == "buffers" and is_lone else call.purpose)
    return next((f"; {text}" for purpose, text in _ADVICE.items() if purpose in purposes), "")


def on_threads(calls: Iterable[Call]) -> str:
    """For threads that share a group, whose calls each rank interleaves in its own way."""
    if any(call.purpose == "async save" for call in calls):
        return 'give async_save a process_group of its own, such as new_group(backend="gloo")'
    return "give each thread a group of its own"
