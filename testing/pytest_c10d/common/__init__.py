"""The conformance suite: abstract test classes to subclass for your own backend or store."""

from .comm import AbstractCommTest
from .ddp import AbstractDistributedDataParallelTest
from .mesh import AbstractDeviceMeshTest
from .store import AbstractStoreTest
from .timeout import AbstractTimeoutTest

__all__ = [
    "AbstractCommTest",
    "AbstractDeviceMeshTest",
    "AbstractDistributedDataParallelTest",
    "AbstractStoreTest",
    "AbstractTimeoutTest",
]
