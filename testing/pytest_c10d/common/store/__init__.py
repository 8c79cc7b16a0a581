"""The conformance tests of stores."""

from .queues import QueueTests
from .sharing import SharingTests
from .values import ValueTests
from .waiting import WaitingTests


class AbstractStoreTest(ValueTests, WaitingTests, SharingTests, QueueTests):
    """The tests of any `torch.distributed.Store`.

    They check its values and keys, what wakes a blocked call, its timeouts, and whether its
    operations stay atomic when three processes race. `set`, `get`, `add`, `compare_set`, `check`,
    `wait` and `set_timeout` are required. A call that should return or time out has 3 s of grace,
    after which its test fails.

    To run the tests, write a subclass whose name starts with `Test`, and define a fixture named
    `store` in it. The subclass may list the features that the store lacks in `unsupported`, and its
    defects in `known_failures`.
    """
