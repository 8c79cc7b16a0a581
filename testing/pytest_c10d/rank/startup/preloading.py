"""Has the template import what its ranks turned out to need, as far as that is safe."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType, FunctionType

import psutil

from ...launch import keeper
from ...protocol.template import Import, TemplateReady, is_torchs_own, reads_of
from .. import preloaded, variables

_SECONDS_FOR_A_MODULE = 120


def preload(request: Import) -> TemplateReady:
    modules = request.modules
    # Imports cannot be undone, and a new template would end the ranks that are kept.
    safe = len(modules) if all(map(is_torchs_own, modules)) else _try_in_a_copy(request)
    with preloaded.recording():
        read = {name for names in _import_each(modules[:safe]) for name in names}
    refused = modules[safe].partition(".")[0] if safe < len(modules) else None
    return TemplateReady(hazard(), refused, frozenset(read))


def hazard() -> str | None:
    import torch

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "collecting the tests made a process group"
    if torch.cuda.is_initialized() or _has_opened_a_gpu():
        return "collecting the tests initialised a GPU driver"
    if (others := psutil.Process().num_threads() - 1) > 0:
        named = [t.name for t in threading.enumerate() if t is not threading.main_thread()]
        which = ", ".join(named) or "native ones, as a tensor operation at import starts"
        return f"collecting the tests left {others} other thread(s) running ({which})"
    return None


def _try_in_a_copy(request: Import) -> int:
    """How many of the modules can be imported before one does what a fork must not inherit."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if not (copy := os.fork()):
        try:
            signal.set_wakeup_fd(-1)
            before, known = _shared_with_forks(), len(sys.modules)
            for read in _import_each(request.modules):
                # Most came with an earlier one.
                if len(sys.modules) != known:
                    known = len(sys.modules)
                    if (
                        hazard()
                        or reads_of(request.varying, read)
                        or _shared_with_forks() != before
                    ):
                        break
                theirs.send_bytes(b"")
        finally:
            os._exit(0)
    theirs.close()
    safe = 0
    with ours, contextlib.suppress(EOFError):
        while safe < len(request.modules) and ours.poll(_SECONDS_FOR_A_MODULE):
            ours.recv_bytes()
            safe += 1
    keeper.kill_tree(copy)
    os.waitpid(copy, 0)
    return safe


def _import_each(modules: Sequence[str]) -> Iterator[set[str]]:
    """Yields after each, with the variables that it has read."""
    read: set[str] = set()

    def on_read(name: str, reader: FrameType) -> None:
        if not variables.is_by_torch(reader):
            read.add(name)

    with warnings.catch_warnings(), variables.watching(on_read):
        warnings.simplefilter("ignore")
        for name in modules:
            read.clear()
            # Some entries of sys.modules are made by their parent, and cannot be imported.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
            yield set(read)


def _shared_with_forks() -> object:
    """What hiding a module cannot undo: files, child processes, the folder, changes to torch."""
    import torch

    settings = (
        *(torch.get_default_dtype(), torch.is_grad_enabled(), torch.initial_seed()),
        *(torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()),
    )
    patched = (torch, torch.distributed, torch.nn.functional, torch.Tensor, torch.nn.Module)
    patches = [
        value
        for owner in patched
        for value in vars(owner).values()
        if type(value) is FunctionType and not is_torchs_own(value.__globals__["__name__"])
    ]
    children = multiprocessing.active_children()
    return psutil.Process().num_fds(), children, os.getcwd(), settings, patches


def _has_opened_a_gpu() -> bool:
    """`torch.cuda.is_available()` does this, and `is_initialized()` does not show it."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")):
                return True
    return False
