"""The conformance suite: abstract bases that any backend or store can inherit."""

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
