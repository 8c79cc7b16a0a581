"""The conformance suite: abstract bases that any backend or store can inherit."""

from .comm import AbstractCommTest
from .timeout import AbstractTimeoutTest

__all__ = ["AbstractCommTest", "AbstractTimeoutTest"]
