"""Gives a rank its environment variables."""

import os

from ..protocol.orders import Environment


def apply(changes: Environment) -> None:
    """Sets each variable in this process, or removes it if its value is None."""
    for name, text in changes:
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text
