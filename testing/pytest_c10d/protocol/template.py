"""What the controller and a template tell each other."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

ANY_ENDING = "*"
"""A loop over the environment reads `*`, or such as `TQDM_*` if it picks names by their start."""


class Read(NamedTuple):
    """The first read of a variable."""

    place: str
    loaded_before: tuple[str, ...] | None
    """The modules that had loaded to their end by then, if ranks can load the rest themselves."""


class TemplateReady(NamedTuple):
    """The template has imported what it was asked to."""

    hazard: str | None
    """Why forking the template is unsafe, if it is."""
    refused: str | None = None
    """A package that it did not import, since that would have spoilt it. It stopped there."""
    variables: frozenset[str] = frozenset()
    """Those that installed packages have read as it imported them."""
    read_at_load: Mapping[str, Read] = {}
    """The variables that were read as it collected."""


class Fork(NamedTuple):
    """Asks the template for a rank. The descriptor of the rank's channel follows."""

    stem: str


class Kill(NamedTuple):
    """Asks the template to end a rank."""

    stem: str


class Import(NamedTuple):
    """Asks the template to import modules, torch among them."""

    modules: tuple[str, ...]
    varying: frozenset[str] = frozenset()
    """Variables that differ between ranks or tests, which the modules must not read."""


class Finish:
    """Tells the template to end its pytest session."""


class Reaped(NamedTuple):
    """A forked rank has ended."""

    stem: str
    status: int


def reads_of(names: Collection[str], reads: Iterable[str]) -> list[str]:
    """Those of the reads that would have seen one of these variables."""
    return [
        read
        for read in reads
        if read in names
        or (read.endswith(ANY_ENDING) and any(name.startswith(read[:-1]) for name in names))
    ]


def is_torchs_own(module: str) -> bool:
    """torch, and what it imports when first needed. A template can always preload these."""
    return module.partition(".")[0] in ("torch", "sympy", "mpmath", "numpy", "networkx", "einops")
