"""Descriptions of torch's own backends."""

from .backend import Backend

GLOO = Backend("gloo")
NCCL = Backend("nccl", device="cuda")
