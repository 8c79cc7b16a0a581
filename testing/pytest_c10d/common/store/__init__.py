"""Stores."""

from .queues import QueueTests
from .sharing import SharingTests
from .values import ValueTests
from .waiting import WaitingTests


class AbstractStoreTest(ValueTests, WaitingTests, SharingTests, QueueTests):
    """Checks any `torch.distributed.Store`.

    A subclass defines the fixture `store`, and may list `unsupported` and `known_failures`.
    docs/stores.md has an example.
    """
