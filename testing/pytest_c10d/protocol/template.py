"""What the controller and a template tell each other."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

ALL_VARIABLES = "*"
"""Stands for the names that a loop over the whole environment has read."""


class TemplateReady(NamedTuple):
    """The template has imported what it was asked to."""

    hazard: str | None
    """Why forking the template is unsafe, if it is."""
    refused: str | None = None
    """A package that it did not import, since that would have spoilt it. It stopped there."""
    variables: frozenset[str] = frozenset()
    """Those that installed packages have read as it imported them."""
    read_at_load: Mapping[str, str] = {}
    """The variables that were read as it collected, each with the place of its first read."""


class Fork(NamedTuple):
    """Asks the template for a rank. The descriptor of the rank's channel follows."""

    stem: Path


class Kill(NamedTuple):
    """Asks the template to end a rank."""

    stem: Path


class Import(NamedTuple):
    """Asks the template to import modules, torch among them."""

    modules: tuple[str, ...]
    varying: frozenset[str] = frozenset()
    """Variables that differ between ranks or tests, which the modules must not read."""


class Finish:
    """Tells the template to end its pytest session."""


class Reaped(NamedTuple):
    """A forked rank has ended."""

    stem: Path
    status: int


def is_torchs_own(module: str) -> bool:
    """torch, and what it imports when first needed. A template can always preload these."""
    return module.partition(".")[0] in ("torch", "sympy", "mpmath", "numpy", "networkx", "einops")
