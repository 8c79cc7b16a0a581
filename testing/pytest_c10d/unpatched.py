"""The standard library as it was before any test could mock or freeze it."""

import _thread
import builtins
import contextlib
import io
import itertools
import os
import threading
import time
from collections.abc import Iterator


class Real:
    """For code that runs beside a test. In a class, because freezegun rewrites modules' globals."""

    monotonic = staticmethod(time.monotonic)
    process_time = staticmethod(time.process_time)
    sleep = staticmethod(time.sleep)
    time = staticmethod(time.time)
    exit = staticmethod(os._exit)
    thread_id = staticmethod(threading.get_ident)
    threads = staticmethod(threading.enumerate)
    start_thread = staticmethod(_thread.start_new_thread)
    """Not a `threading.Thread`, so that a test which counts those does not see it."""


_ORIGINALS = tuple(
    (vars(module), dict(vars(module)), [*vars(module).values()])
    for module in (time, os, os.path, io)
)
_OPEN = open


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Lifts mocks of `time`, `os` and `open`, for code that runs while no test's code does."""
    lifted = [
        (names, name, original, names[name])
        for names, originals, values in _ORIGINALS
        # This runs several times for each test, and nearly always ends here.
        if [*itertools.islice(names.values(), len(values))] != values
        for name, original in originals.items()
        if callable(original) and names.get(name, original) is not original
    ]
    if builtins.open is not _OPEN:
        lifted.append((vars(builtins), "open", _OPEN, builtins.open))
    for names, name, original, _ in lifted:
        names[name] = original
    try:
        yield
    finally:
        for names, name, _, mock in lifted:
            names[name] = mock
