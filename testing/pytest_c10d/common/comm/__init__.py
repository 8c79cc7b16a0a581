"""Collectives, point-to-point calls, groups and handles."""

import pytest

from pytest_c10d import Backend

from .barrier import BarrierTests
from .collectives import CollectiveTests
from .kit.marks import DEADLINE
from .layouts import LayoutTests
from .sequences import SequenceTests
from .support import SupportTests


@pytest.mark.ranks(2, timeout=DEADLINE)
class AbstractCommTest(
    SequenceTests,
    LayoutTests,
    BarrierTests,
    CollectiveTests,
    SupportTests,
):
    """What torch.distributed promises of any backend. Subclass it and set `backend`."""

    backend: Backend | str | None = None
