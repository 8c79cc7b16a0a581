"""`AbstractCommTest`, the base that tests collectives, transfers, groups and handles."""

from collections.abc import Sequence

import pytest

from ... import Backend, KnownFailure
from .accelerators import AcceleratorTests
from .arguments import ArgumentTests
from .barrier import BarrierTests
from .collectives import CollectiveTests
from .functional import FunctionalTests
from .generated import GeneratedTests
from .groups import GroupTests
from .interfaces import InterfaceTests
from .layouts import LayoutTests
from .leaks import LeakTests
from .methods import MethodTests
from .objects import ObjectTests
from .pairs import PairTests
from .point_to_point import PointToPointTests
from .process_exit import ProcessExitTests
from .repeats import RepeatTests
from .sequences import SequenceTests
from .special_values import SpecialValueTests
from .splits import SplitTests
from .subgroups import SubgroupTests
from .support import SupportTests
from .work import WorkTests


# pytest runs the last base's tests first.
# The tests ask the backend itself what it refuses, and so break NCCL's rules on purpose.
@pytest.mark.ranks(2, timeout=30, rules="off")
@pytest.mark.filterwarnings("ignore:.*_coalesced` will be deprecated")
@pytest.mark.filterwarnings("ignore:backend_options._timeout was specified")
class AbstractCommTest(
    GeneratedTests,
    RepeatTests,
    PairTests,
    AcceleratorTests,
    SplitTests,
    MethodTests,
    InterfaceTests,
    ProcessExitTests,
    LeakTests,
    FunctionalTests,
    ArgumentTests,
    SubgroupTests,
    GroupTests,
    ObjectTests,
    WorkTests,
    PointToPointTests,
    SequenceTests,
    LayoutTests,
    BarrierTests,
    SpecialValueTests,
    CollectiveTests,
    SupportTests,
):
    """Checks that a backend communicates as `torch.distributed` promises.

    Subclass it under a name that starts with `Test`, and set `backend` to your `Backend` or to its
    name. A subclass without `backend` runs on the backends that `--c10d-backend` gives.

    The tests run on 1 to 8 ranks. They cover collectives, point-to-point calls, groups, the handles
    of asynchronous calls, leaks, and the refusal of bad arguments. On an accelerator they also
    cover streams, `device_id` and splits. Each test's docstring states the promise that it checks.

    List what your backend lacks in the `unsupported` of its `Backend`. An operation, dtype or
    reduce op that is listed there must raise, and a test that only depends on it is skipped. List
    your backend's bugs in `known_failures`, on the `Backend` or on your subclass. Those entries add
    to the entries of this class, which record defects of torch itself.
    """

    backend: Backend | str | None = None
    known_failures: Sequence[KnownFailure] = (
        # These defects are in torch itself, so every backend has them.
        KnownFailure(
            "AbstractCommTest::test_nn_functional_in_subgroup[*-broadcast]",
            "the source's global rank is compared with its group rank, so its gradient is zeroed",
            link="https://github.com/pytorch/pytorch/issues/130515",
            torch=("2.10", "2.13"),
            fixed_in="2.16",
        ),
        KnownFailure(
            "AbstractCommTest::test_local_synchronization_after_partial_group",
            "each rank names the new group after how many it is in, so the ranks never meet",
            link="https://github.com/pytorch/pytorch/issues/173608",
            kind=("error", "hang", "crash"),
            torch=("2.10", "2.13"),
            fixed_in="2.16",
        ),
        KnownFailure(
            "AbstractCommTest::test_work_exception",
            "torch cannot convert the result of Work.exception to Python, and raises TypeError",
            kind="error",
            fixed_in="2.13",
            # A handle that is written in Python may answer by itself.
            strict=False,
        ),
    )
