"""Parses the words, such as "nccl -tags", that choose which rules a test is held to."""

import difflib
from typing import get_args

from ..errors import Misuse
from ..protocol.rules import NCCL_RULES, REPLICAS, TRAINING_RULES, Rule

_ALL: frozenset[Rule] = frozenset(get_args(Rule))
_SETS = {"nccl": NCCL_RULES, "training": TRAINING_RULES, "replicas": REPLICAS}
_OFF = ("off", "false", "no", "none", "0")


def choose(given: object, so_far: frozenset[Rule] | None = None) -> frozenset[Rule] | None:
    """Returns the rules that hold once the words in `given` are applied to the rules `so_far`.

    The name of a set, such as "nccl", adds the set's rules. "off" gives None, for no rules. A minus
    and a rule's name, such as "-tags", takes that rule away, after all the other words.
    """
    several = given if isinstance(given, (list, tuple)) else [given]
    if not all(isinstance(one, str) or one is False for one in several):
        raise Misuse(f"rules is {given!r}; give 'nccl', 'training', 'off', or such as 'nccl -tags'")
    words = " ".join(map(str, several)).lower().replace(",", " ").replace("_", "-").split()
    for word in sorted(words, key=lambda word: word.startswith("-")):
        if word in _SETS:
            so_far = _SETS[word].union(so_far or ())
        elif word in _OFF:
            so_far = None
        elif word.startswith("-") and word[1:] in _ALL:
            so_far = so_far and frozenset(rule for rule in so_far if rule != word[1:])
        else:
            close = difflib.get_close_matches(word, [*_SETS, *(f"-{rule}" for rule in _ALL)], 1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            raise Misuse(
                f"rules has no {word!r}; {hint}give nccl, training, replicas or off, and to allow "
                f"a rule, a minus and one of {', '.join(get_args(Rule))}"
            )
    return so_far
