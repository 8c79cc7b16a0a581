"""The names of everything that a backend may declare unsupported."""

import difflib
import functools
from collections.abc import Iterable, Sequence

OPERATIONS = (
    "all_gather",
    "all_gather_coalesced",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "gather",
    "monitored_barrier",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "scatter",
    "send",
)
DTYPES = (
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "uint16",
    "uint32",
    "uint64",
    "bool",
    "float8_e4m3fn",
    "float8_e5m2",
)
REDUCE_OPS = ("SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR", "PREMUL_SUM")
FEATURES = {
    "any_source": "recv without naming the sender",
    "float16_avg_range": "AVG of float16 stays finite where the sum would not",
    "functional": "functional collectives, which reach the backend from C++",
    "futures": "Work.get_future",
    "min_max_keep_nan": "MIN and MAX give NaN if any rank holds NaN",
    "objects": "the collectives and transfers of Python objects",
    "reduce_keeps_inputs": "reduce leaves the tensors of the other ranks as they were",
    "sparse": "sparse COO tensors",
    "subgroups": "new_group",
    "tags": "a receive takes only a message that was sent with its tag",
    "uneven": "pieces of different lengths in one call",
    "ddp": "DistributedDataParallel",
    "ddp_cpp_hooks": "DDP's built-in hooks, which need a future that was made in C++",
    "device_mesh": "DeviceMesh and DTensor",
    "fsdp": "fully_shard",
    "init_device_mesh": "meshes that make their own groups, with torch's new_group",
    "call_timeout": "the timeout in one call's options, such as AllreduceOptions, bounds that call",
    "group_timeout": "the timeout given to init_process_group or new_group bounds a call",
    "timeout_errors": "a timeout or a lost peer raises; without this a watchdog ends the process",
    "wait_timeout": "Work.wait(timeout) gives up",
    "abort": "ProcessGroup.abort frees a call that is stuck",
    "coalescing": "torch's coalescing manager, which issues several calls as one",
    "completion_hooks": "a hook that the group calls as each call completes",
    "device_coalescing": "the coalescing manager when it is given a device, as NCCL's users do",
    "device_id": "init_process_group(device_id=), on an accelerator",
    "sequence_numbers": "the group counts its calls",
    "set_timeout": "ProcessGroup.set_timeout changes the timeout of a live group",
    "shrink": "shrink_group",
    "split": "split_group, which before torch 2.16 needs an accelerator",
}
_SYNONYMS = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
    "isend": "send",
    "irecv": "recv",
}
NAMES = (*OPERATIONS, *DTYPES, *REDUCE_OPS, *FEATURES)


def normalise(declared: Iterable[object]) -> frozenset[str]:
    """Checks a list of capabilities, and returns each combination in one standard spelling."""
    if isinstance(declared, str):
        declared = [declared]
    return frozenset("+".join(sorted(_names(str(entry).split("+")))) for entry in declared)


def lacking(unsupported: Iterable[str], wanted: Iterable[object]) -> str | None:
    """Returns the entry of `unsupported` that rules out using all the `wanted` names together.

    None means that no entry rules them out.
    """
    return _lacking(frozenset(unsupported), tuple(map(str, wanted)))


@functools.cache
def _lacking(unsupported: frozenset[str], wanted: tuple[str, ...]) -> str | None:
    names = _names(wanted)
    return min((entry for entry in unsupported if names.issuperset(entry.split("+"))), default=None)


def dtype(given: object) -> str:
    """Returns the name of a dtype, such as "int16". Raises ValueError if the dtype is unknown."""
    return _names([given], DTYPES, "dtype").pop()


def _names(
    given: Iterable[object], choices: Sequence[str] = NAMES, kind: str = "capability"
) -> set[str]:
    """Returns each name's standard spelling. Raises ValueError for a name not in `choices`."""
    # Only the part after the last dot counts, so that torch.int16 and ReduceOp.AVG work as names.
    names = {str(one).strip().rpartition(".")[2] for one in given}
    names = {_SYNONYMS.get(name, name) for name in names}
    for name in sorted(names.difference(choices)):
        lowered = {known.lower(): known for known in choices}
        close = difflib.get_close_matches(name.lower(), lowered, n=1)
        hint = (
            f"did you mean {lowered[close[0]]!r}?" if close else f"choose from {', '.join(choices)}"
        )
        raise ValueError(f"unknown {kind} {name!r}; {hint}")
    return names
