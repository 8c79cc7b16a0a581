"""Known failures of gloo in DDP and device meshes. Those of torch itself are in the bases."""

from ..known_failure import KnownFailure

DEFECTS: tuple[KnownFailure, ...] = ()
