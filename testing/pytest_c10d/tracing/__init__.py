"""Records a process's `torch.distributed` calls in a file, which `diagnosis` reads.

Tracing does not need pytest.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.rules import Rule
from .ring import Reader

if TYPE_CHECKING:
    from .attachment import Attachment


def attach(folder: str | os.PathLike[str], *, rules: Collection[Rule] = ()) -> "Attachment":
    """Traces this process until it ends, into a file in `folder`.

    Call this function in the main thread, before any process group is made.
    """
    # That module imports torch, which a process that only reads traces does not need.
    from .attachment import Attachment

    os.makedirs(folder, exist_ok=True)
    return Attachment(os.path.join(folder, f"{os.getpid()}.trace"), rules)


def traces_in(folder: str | os.PathLike[str], size: int) -> list[Reader]:
    """Returns a reader for the trace of each attached process of one launch, in rank order."""
    readers = (Reader(str(path)) for path in Path(folder).glob("*.trace"))
    found = [(reader.status().rank, reader) for reader in readers]
    ranks = [rank for rank, _ in found if rank is not None]
    if sorted(ranks) != list(range(size)):
        raise ValueError(f"{folder} needs one trace for each of {size} ranks, not of {ranks}")
    by_rank = dict(found)
    return [by_rank[rank] for rank in range(size)]
