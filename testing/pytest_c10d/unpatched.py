"""The standard library's functions as they were before any test could mock or freeze them."""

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
    """The real clock and thread functions, for code that runs at the same time as a test.

    They are kept in a class because freezegun rewrites the globals of modules.
    """

    monotonic = staticmethod(time.monotonic)
    process_time = staticmethod(time.process_time)
    sleep = staticmethod(time.sleep)
    time = staticmethod(time.time)
    exit = staticmethod(os._exit)
    thread_id = staticmethod(threading.get_ident)
    threads = staticmethod(threading.enumerate)
    start_thread = staticmethod(_thread.start_new_thread)
    """Starts a thread that is no `threading.Thread`, so a test that counts threads misses it."""


_ORIGINALS = tuple(
    (vars(module), dict(vars(module)), [*vars(module).values()])
    for module in (time, os, os.path, io)
)
_OPEN = open


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Lifts any mocks of `time`, `os`, `os.path`, `io` and `open` until the block ends.

    The mocks are lifted for every thread, so use this only while no code of a test is running.
    """
    lifted = [
        (names, name, original, names[name])
        for names, originals, values in _ORIGINALS
        # A quick check comes first, since this runs several times a test and rarely finds a mock.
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
