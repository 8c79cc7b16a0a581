"""The description of NCCL, and of RCCL on ROCm, which torch calls by the same name.

The description is read from torch's and NCCL's sources. docs/platforms.md says how much of it has
run on a GPU.
"""

from typing import Any

from . import machine
from .backend import Backend
from .known_failure import KnownFailure, in_comm_tests


class _BeforeSm90(KnownFailure):
    """A known failure that applies only to GPUs that are older than sm90."""

    def applies(self, torch_version: str, platform: str) -> bool:
        return super().applies(torch_version, platform) and not machine.has_only_sm90_or_later()


def _defect(
    test: str,
    cases: str,
    reason: str,
    issue: int | None = None,
    *,
    is_seen: bool = False,
    **more: Any,
) -> list[KnownFailure]:
    # No entry is strict. Even a failure that was seen was seen on only one release of torch, and
    # with ranks that shared a GPU.
    reason += "; seen with torch 2.11" if is_seen else "; read from the source, not seen on a GPU"
    return in_comm_tests(test, cases, reason, issue, strict=False, **more)


_RAW_MEMORY = "the layout is not checked, and the tensor is taken for contiguous memory"
_DEFECTS = (
    *_defect(
        "test_reduce_op",
        "PREMUL_SUM",
        "for bfloat16, half of a float32 factor is read as the factor",
        190745,
    ),
    *_defect(
        "test_reduce_op_counts_every_rank",
        "1-reduce_scatter*-PREMUL_SUM",
        "on one rank, reduce_scatter is a copy that ignores the factor",
        170922,
        is_seen=True,
    ),
    *_defect(
        "test_strided", "scatter reduce_scatter_single", _RAW_MEMORY, is_seen=True, fixed_in="2.15"
    ),
    *_defect(
        "test_transposed", "reduce_scatter_single", _RAW_MEMORY, is_seen=True, fixed_in="2.15"
    ),
    *_defect(
        "test_pairs_with_layout",
        "scatter-* reduce_scatter_single-*",
        _RAW_MEMORY,
        fixed_in="2.15",
    ),
    *_defect(
        "test_pairs_with_layout",
        "reduce_scatter-channels_last",
        "a channels-last output passes the check, but the result lands in a temporary copy",
        163712,
        fixed_in="2.15",
    ),
    *_defect(
        "test_bad_list_length",
        "all_gather reduce_scatter all_to_all",
        "the list's length is not checked, so memory past it is used",
        kind=("wrong", "error", "hang", "crash"),
        is_seen=True,
    ),
    *_defect(
        "test_indivisible_length",
        "all_to_all_single",
        "equal splits are not checked to divide the length",
        101380,
        is_seen=True,
    ),
    *_defect(
        "test_dtype",
        "*reduce*-float8_* broadcast-float8_* all_gather*-float8_*",
        "GPUs before sm90 refuse float8 in reductions, and with some NCCL releases elsewhere",
        kind="error",
        make=_BeforeSm90,
    ),
)

NCCL = Backend(
    "nccl",
    device="cuda",
    # By default the watchdog gives debug dumps a minute before it ends the process.
    env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"},
    unsupported=[
        "all_gather_coalesced",
        "monitored_barrier",
        "int16",
        "uint16",
        "uint32",
        "uint64",
        *(
            f"{operation}+{dtype}"
            for operation in ("gather", "reduce_scatter", "reduce_scatter_single")
            for dtype in ("complex64", "complex128")
        ),
        "BAND",
        "BOR",
        "BXOR",
        "AVG+bool",
        "PREMUL_SUM+float8_e4m3fn",
        "PREMUL_SUM+float8_e5m2",
        "any_source",
        "sparse",
        "tags",
        "call_timeout",
        "timeout_errors",
        # The implementation that is the default from torch 2.15 has no completion hooks.
        *(["completion_hooks"] if machine.release() >= (2, 15) else []),
    ],
    known_failures=_DEFECTS,
)
"""The description of NCCL on CUDA devices, and of RCCL on ROCm.

The name `"nccl"` stands for this description. Its known failures are not strict, since many of them
were only read from the source.
"""
