"""A strict torch.distributed backend in pure Python, which moves its data through a Store."""

from .description import REFERENCE, describe
from .group import ReferenceGroup
from .work import ReferenceWork

__all__ = ["REFERENCE", "ReferenceGroup", "ReferenceWork", "describe"]
