"""The conformance tests of DistributedDataParallel, compared with training in one process."""

from collections.abc import Sequence

import pytest

from ... import Backend, KnownFailure
from .accelerators import AcceleratorTests
from .checkpointing import CheckpointingTests
from .gradients import GradientTests
from .graphs import GraphTests
from .hooks import HookTests
from .join import JoinTests
from .powersgd import PowerSGDTests
from .state import StateTests


# A rank's first DDP imports torch._dynamo, which with no cached bytecode can take half a minute.
@pytest.mark.ranks(2, timeout=120)
@pytest.mark.c10d_needs("ddp", "futures", "all_reduce", "SUM", "float32")
@pytest.mark.c10d_needs("all_gather")
@pytest.mark.c10d_needs("broadcast")
class AbstractDistributedDataParallelTest(
    GradientTests,
    GraphTests,
    CheckpointingTests,
    StateTests,
    JoinTests,
    HookTests,
    PowerSGDTests,
    AcceleratorTests,
):
    """The tests of `DistributedDataParallel` on a backend, compared with training in one process.

    They cover gradients, buffers, activation checkpointing, `join` and communication hooks, on 1 to
    4 ranks. To run them, write a subclass whose name starts with `Test`, and set its `backend`.
    """

    backend: Backend | str | None = None
    """The backend to test, as a `Backend` or a name. With None, `--c10d-backend` chooses it."""
    known_failures: Sequence[KnownFailure] = (
        KnownFailure(
            "AbstractDistributedDataParallelTest::test_ddp_batched_powersgd_hook",
            "torch's batched_powerSGD_hook gives one matrix to a helper that asserts a batch",
            torch=("2.10", "2.13", "2.16"),
        ),
        KnownFailure(
            "AbstractDistributedDataParallelTest::test_ddp_batch_norm_two_forwards",
            "autograd takes DDP's syncing of buffers for an in-place change, and backward raises",
            kind="error",
            torch="2.10",
            fixed_in="2.13",
        ),
    )
    """The tests that are expected to fail. This base lists the defects of torch itself.

    A subclass's list adds to this list and to the backend's.
    """
