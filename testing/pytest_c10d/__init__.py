"""A pytest plugin that runs tests on several torch.distributed ranks.

Each public name is imported when it is first used, so importing this package loads neither torch
nor pytest. A rank imports the package before pytest starts, too early for pytest to rewrite its
assertions, hence: PYTEST_DONT_REWRITE
"""

# Not even `typing` is imported: this file runs before `early`, which loads only built-in modules.
TYPE_CHECKING = False
if TYPE_CHECKING:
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
    from .marks.marker import RankKeywords
    from .marks.shared import shared_fixture
    from .rank.group.testcase import MultiProcessTestCase
    from .rank.group.world import World
    from .run_ranks.fixture import RunRanks
    from .run_ranks.launching import ScriptOutput
    from .training.recording import Recording
    from .training.records import RecordedCall

# The modules are searched in order. Those that import torch come last, so that looking up any
# other name does not load torch.
_MODULES = (
    "errors",
    "backends.known_failure",
    "backends.backend",
    "backends.gloo",
    "backends.nccl",
    "rank.group.world",
    "marks.gates",
    "marks.identity",
    "marks.marker",
    "marks.shared",
    "rank.group.testcase",
    "run_ranks.fixture",
    "training.recording",
)
__all__ = [
    "GLOO",
    "NCCL",
    "Backend",
    "KnownFailure",
    "MultiProcessTestCase",
    "RankCrash",
    "RankFailure",
    "RankHang",
    "RankKeywords",
    "RecordedCall",
    "Recording",
    "RunRanks",
    "ScriptOutput",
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for path in _MODULES:
                module = __import__(f"{__name__}.{path}", fromlist=[name])
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
