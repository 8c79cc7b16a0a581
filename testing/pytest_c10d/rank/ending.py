"""What plain pytest and the interpreter do at the end, for a rank that may end without them."""

import gc
import sys
import threading
import traceback
import warnings

import pytest

from .._compat import pytest_api, python_api
from ..unpatched import Real

_MOST_COLLECTIONS = 5


def settle(config: pytest.Config, seconds: float) -> None:
    """Wait for the tests' threads, and bring to light what finalizers raise."""
    __tracebackhide__ = True
    with pytest_api.recording_warnings(config):
        join_threads(seconds)
        # A finalizer can make more garbage.
        for _ in range(_MOST_COLLECTIONS):
            if not gc.collect():
                break
        pytest_api.warn_of_stray_exceptions(config)


def save_coverage() -> None:
    """Coverage saves in an exit handler, which `os._exit` does not run."""
    coverage = sys.modules.get("coverage")
    if coverage and (current := coverage.Coverage.current()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            current.stop()
            current.save()


def join_threads(seconds: float) -> None:
    __tracebackhide__ = True
    limit = Real.monotonic() + seconds
    if _lasting():
        # It waits for executors that are still at work, hence the thread.
        threading.Thread(target=python_api.dismiss_idle_threads, daemon=True).start()
    while threads := _lasting():
        threads[0].join(max(limit - Real.monotonic(), 0))
        if frame := threads[0].is_alive() and sys._current_frames().get(threads[0].ident or 0):
            pytest.fail(
                f"the thread {threads[0].name!r} outlived its test by {seconds:g} s. It is no "
                f"daemon, so it would keep Python from ending:\n"
                + "".join(traceback.format_stack(frame)),
                pytrace=False,
            )


def _lasting() -> list[threading.Thread]:
    main = threading.main_thread()
    return [thread for thread in Real.threads() if not thread.daemon and thread is not main]
