"""Known failures of gloo."""

from ...known_failure import KnownFailure

DEFECTS: tuple[KnownFailure, ...] = ()
