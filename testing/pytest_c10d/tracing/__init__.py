"""Records a process's `torch.distributed` calls in a file, for `diagnosis`. It needs no pytest."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.rules import Rule
from .ring import Reader

if TYPE_CHECKING:
    from .attachment import Attachment


def attach(folder: str | os.PathLike[str], *, rules: Collection[Rule] = ()) -> "Attachment":
    """Trace this process until it ends. Call it in the main thread, before any group is made."""
    from .attachment import Attachment  # It imports torch, which reading a trace does not need.

    os.makedirs(folder, exist_ok=True)
    return Attachment(os.path.join(folder, f"{os.getpid()}.trace"), rules)


def traces_in(folder: str | os.PathLike[str], size: int) -> list[Reader]:
    """Those of one launch's attached processes, in rank order."""
    readers = (Reader(str(path)) for path in Path(folder).glob("*.trace"))
    found = [(reader.status().rank, reader) for reader in readers]
    if sorted(ranks := [rank for rank, _ in found if rank is not None]) != list(range(size)):
        raise ValueError(f"{folder} needs one trace for each of {size} ranks, not of {ranks}")
    return list(map(dict(found).__getitem__, range(size)))
