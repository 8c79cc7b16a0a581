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
"""The rules that go by `protocol.facts`."""
Model = Literal["lazy", "eager"]
"""When a group's communicators are made. An eager group has only one, made with the group."""
