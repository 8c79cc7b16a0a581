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
TrainingRule = Literal[
    "replicas",
    "same-samples",
    "same-order",
    "own-copies",
    "no-gradient",
    "eval-mode",
    "lost-state",
    "one-file",
    "shard-score",
    "padding",
]
Rule = Literal[NcclRule, TrainingRule]
NCCL_RULES: frozenset[Rule] = frozenset(get_args(NcclRule))
REPLICAS: frozenset[Rule] = frozenset(["replicas"])
TRAINING_RULES: frozenset[Rule] = frozenset(get_args(TrainingRule))
ON_FACTS = TRAINING_RULES - REPLICAS
"""The rules that are judged from the records in `protocol.facts`."""
Model = Literal["lazy", "eager"]
"""The way in which NCCL's communicators are made.

A lazy communicator is made by its first call. An eager group has only one communicator, which is
made with the group.
"""
