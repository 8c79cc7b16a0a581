"""Arranges a template's memory so that a fork has few pages to copy."""

import contextlib
import ctypes
import gc
from pathlib import Path
from types import FunctionType

from ..._compat import python_api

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


def keep_code() -> None:
    """It holds nothing of a rank's, and freeing it would be a quarter of a program's exit."""
    functions = (one for one in gc.get_objects() if type(one) is FunctionType)
    python_api.keep_for_good([function.__code__ for function in functions])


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
