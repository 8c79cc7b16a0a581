"""Spares pytest's process from searching torch's objects for garbage, which takes over a second."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from .. import finalizers


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    """Around a large import. What it leaves counts as old at once, and so is seldom looked at."""
    before = gc.get_threshold()
    # Unlike `gc.disable`, this leaves alone what a module sets as it loads.
    gc.set_threshold(0)
    changed = gc.get_threshold()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        if gc.get_threshold() == changed:
            gc.set_threshold(*before)


def ignore_what_exists() -> None:
    """Only if no test runs in this process, since one may wait for an object to be freed."""
    # pytest reports what the finalizers of the garbage so far raise.
    gc.collect()
    gc.freeze()


def leave_to_the_exit() -> None:
    gc.unfreeze()
    atexit.unregister(_skip_if_nothing_is_lost)
    atexit.register(_skip_if_nothing_is_lost)


def _skip_if_nothing_is_lost() -> None:
    found = filter(finalizers.may_save_something, finalizers.among(gc.get_objects()))
    if all(map(_is_a_standard_stream, found)):
        gc.freeze()


def _is_a_standard_stream(one: Any) -> bool:
    """Python flushes those without the collector."""
    streams = (sys.__stdout__, sys.__stderr__)
    buffers = [getattr(stream, "buffer", None) for stream in streams]
    parts = (*streams, *buffers, *(getattr(buffer, "raw", None) for buffer in buffers))
    return any(one is part for part in parts)
