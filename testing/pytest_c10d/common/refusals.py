"""Distinguishes a backend's refusal of an interface that it lacks from an error caused by a bug."""

import re

_SAYS_SO = re.compile(
    r"(\bnot?\b|n't)[\w ]{0,20}\b(support|implement|available)|un(support|implement)"
    r"|\bonly (\w+ )?support",
    re.IGNORECASE,
)
_OF_A_BUG = (ArithmeticError, AttributeError, LookupError, NameError)


def is_refusal(error: Exception) -> bool:
    """Tells whether an exception says that the backend does not support the call."""
    if isinstance(error, NotImplementedError):
        return True
    # torch raises this text when a group that is written in Python has no inner backend.
    text = str(error).replace("No backend type associated", "not supported")
    return bool(_SAYS_SO.search(text)) and not isinstance(error, _OF_A_BUG)
