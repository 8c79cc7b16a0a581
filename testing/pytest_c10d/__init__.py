"""Run pytest tests on several torch.distributed ranks.

Importing this package does not import torch. A rank imports it before pytest starts, hence:
PYTEST_DONT_REWRITE
"""

from .backend import Backend
from .builtin import GLOO, NCCL
from .errors import RankCrash, RankHang
from .gates import (
    requires_backend,
    requires_gloo,
    requires_nccl,
    requires_nccl_version,
    skip_if_lt_x_gpu,
    skip_if_rocm,
    skip_if_win32,
)
from .known_failure import KnownFailure
from .runner.identity import is_rank
from .testcase import MultiProcessTestCase
from .world import World

__all__ = [
    "GLOO",
    "NCCL",
    "Backend",
    "KnownFailure",
    "MultiProcessTestCase",
    "RankCrash",
    "RankHang",
    "World",
    "is_rank",
    "requires_backend",
    "requires_gloo",
    "requires_nccl",
    "requires_nccl_version",
    "skip_if_lt_x_gpu",
    "skip_if_rocm",
    "skip_if_win32",
]
