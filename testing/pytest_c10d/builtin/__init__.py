"""Descriptions of torch's own backends."""

from .gloo import GLOO
from .nccl import NCCL

__all__ = ["GLOO", "NCCL"]
