"""NCCL, and RCCL on ROCm, which torch calls by the same name.

What it lacks is read from torch's source. This description has never been run on a GPU.
"""

from .backend import Backend

NCCL = Backend(
    "nccl",
    device="cuda",
    unsupported=[
        *("all_gather_coalesced", "monitored_barrier"),
        *("int16", "uint16", "uint32", "uint64", "gather+complex64", "gather+complex128"),
        *("BAND", "BOR", "BXOR", "PREMUL_SUM+float8_e4m3fn", "PREMUL_SUM+float8_e5m2"),
        *("any_source", "sparse", "tags", "call_timeout", "timeout_errors"),
    ],
)
