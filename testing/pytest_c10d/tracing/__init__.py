"""Records a process's `torch.distributed` calls in a file, for `diagnosis`. It needs no pytest."""

import atexit
import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from .. import gc_pause
from ..protocol.rules import Rule
from .ring import Reader


def attach(folder: str | os.PathLike[str], *, rules: Collection[Rule] = ()) -> None:
    """Trace this process until it ends. Call it in the main thread, before any group is made."""
    from .sampler import Sampler  # It imports torch, which reading a trace does not need.

    os.makedirs(folder, exist_ok=True)
    gc_pause.hide_pauses()
    sampler, at_exit = Sampler(os.path.join(folder, f"{os.getpid()}.trace")), contextlib.ExitStack()
    sampler.apply_rules(rules)
    at_exit.enter_context(sampler.watching_accesses())
    at_exit.callback(sampler.end)
    atexit.register(at_exit.close)


def traces_in(folder: str | os.PathLike[str], size: int) -> list[Reader]:
    """Those of one launch's attached processes, in rank order."""
    readers = (Reader(str(path)) for path in Path(folder).glob("*.trace"))
    found = [(reader.status().rank, reader) for reader in readers]
    if sorted(ranks := [rank for rank, _ in found if rank is not None]) != list(range(size)):
        raise ValueError(f"{folder} needs one trace for each of {size} ranks, not of {ranks}")
    return list(map(dict(found).__getitem__, range(size)))
