"""Run pytest tests on several torch.distributed ranks.

Importing this package does not import torch. A rank imports it before pytest starts, hence:
PYTEST_DONT_REWRITE
"""

from .backends.backend import Backend
from .backends.gloo import GLOO
from .backends.known_failure import KnownFailure
from .backends.nccl import NCCL
from .errors import RankCrash, RankFailure, RankHang
from .marks.gates import (
    requires_backend,
    requires_gloo,
    requires_nccl,
    requires_nccl_version,
    skip_if_lt_x_gpu,
    skip_if_rocm,
    skip_if_win32,
)
from .marks.identity import is_rank
from .marks.shared import shared_fixture
from .rank.testcase import MultiProcessTestCase
from .rank.world import World

__all__ = [
    "GLOO",
    "NCCL",
    "Backend",
    "KnownFailure",
    "MultiProcessTestCase",
    "RankCrash",
    "RankFailure",
    "RankHang",
    "World",
    "is_rank",
    "requires_backend",
    "requires_gloo",
    "requires_nccl",
    "requires_nccl_version",
    "shared_fixture",
    "skip_if_lt_x_gpu",
    "skip_if_rocm",
    "skip_if_win32",
]
