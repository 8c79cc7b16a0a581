"""The names of NCCL's rules, and of its two ways to make communicators."""

from typing import Literal

Rule = Literal[
    "layout",
    "dtype",
    "reduce-op",
    "operation",
    "recv-size",
    "batch-handle",
    "tags",
    "mixed-batch",
    "first-batch",
    "crosswise",
    "group-order",
    "in-flight",
]
Model = Literal["lazy", "eager"]
"""When a group's communicators are made. An eager group has only one, made with the group."""
