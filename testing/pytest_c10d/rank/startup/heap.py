"""Arranges a template's memory so that a fork has few pages to copy."""

import contextlib
import ctypes
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_SMALL_SIZES = range(512, 0, -16)
_BYTES_OF_EACH_SIZE = 96 << 10


def plug_holes() -> None:
    """A rank's new objects would fill the gaps that freed ones have left, each on another page."""
    allocate = ctypes.pythonapi["PyObject_Malloc"]
    allocate.argtypes = [ctypes.c_size_t]
    for size in _SMALL_SIZES:
        for _ in range(_BYTES_OF_EACH_SIZE // size):
            allocate(size)


def use_huge_pages() -> None:
    """Forking and exiting then take half the time. Linux can do it from 6.1, and else refuses."""
    advise = ctypes.CDLL(None).madvise
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, rights, _, _, _, *name = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            start += -start % _HUGE_PAGE
            size = (end - start) // _HUGE_PAGE * _HUGE_PAGE
            if rights == "rw-p" and name in ([], ["[heap]"]) and size > 0:
                advise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
