"""The names of the rules, and of NCCL's two ways to make communicators."""

from typing import Literal, get_args

NcclRule = Literal[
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
Rule = Literal[NcclRule, "replicas"]
NCCL_RULES: frozenset[Rule] = frozenset(get_args(NcclRule))
REPLICAS: frozenset[Rule] = frozenset(["replicas"])
Model = Literal["lazy", "eager"]
"""When a group's communicators are made. An eager group has only one, made with the group."""
