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


def traces_in(folder: str | os.PathLike[str]) -> list[Reader]:
    """Those of one launch's attached processes, in rank order."""
    found = [Reader(str(path)) for path in Path(folder).glob("*.trace")]
    ranked = [(rank, one) for one in found if (rank := one.status().rank) is not None]
    ranked.sort(key=lambda pair: pair[0])
    if (ranks := [rank for rank, _ in ranked]) != list(range(len(ranks) or 1)):
        raise ValueError(f"{folder} must hold one trace for each rank, but has those of {ranks}")
    return [trace for _, trace in ranked]
