"""Which objects have something left to do when the garbage collector frees them."""

import functools
import io
import itertools
from types import GeneratorType
from typing import Any

from ._compat import python_api
from .protocol.template import is_torchs_own


def among(objects: list[Any]) -> list[Any]:
    """Those that have a `__del__`."""
    # In one pass that runs no Python for each, since torch alone has half a million.
    has_one = functools.cache(lambda kind: hasattr(kind, "__del__"))
    return list(itertools.compress(objects, map(has_one, map(type, objects))))


def is_open_for_writing(file: Any) -> bool:
    try:
        return not file.closed and bool(file.writable())
    except Exception:
        return False


def may_save_something(one: Any) -> bool:
    """For an object that has a `__del__`."""
    if issubclass(type(one), io.IOBase):
        return type(one) not in (io.StringIO, io.BytesIO) and is_open_for_writing(one)
    if isinstance(one, GeneratorType):
        return not one.gi_code.co_filename.startswith(python_api.NOT_THE_USERS)
    return not is_torchs_own(type(one).__module__)
