"""NCCL, and RCCL on ROCm, which torch calls by the same name."""

from ..backend import Backend

NCCL = Backend("nccl", device="cuda")
