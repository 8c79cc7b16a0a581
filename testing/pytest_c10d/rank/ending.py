"""What plain pytest and the interpreter do at the end, for a rank that may end without them."""

import contextlib
import gc
import io
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any, NoReturn

import pytest

from .. import finalizers
from .._compat import pytest_api, python_api
from ..unpatched import Real
from . import destructors, inherited, preloaded

_MOST_COLLECTIONS = 5


def settle(config: pytest.Config, seconds: float) -> None:
    """Wait for the tests' threads, and bring to light what finalizers raise."""
    __tracebackhide__ = True
    with pytest_api.recording_warnings(config):
        _join_threads(seconds)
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


def wind_up_program() -> None:
    """What Python does between a program's last line and the freeing of its objects."""
    __tracebackhide__ = True
    python_api.join_threads_for_good()
    run_exit_handlers()


def run_exit_handlers() -> None:
    save_coverage()
    try:
        python_api.run_exit_handlers()
    finally:
        inherited.end_guard()


def exit_python(status: int) -> NoReturn:
    python_api.keep_for_good((inherited.with_finalizers, preloaded.known))
    inherited.finalize()
    _close(inherited.files)
    python_api.before_modules_are_freed(_free_what_counts)
    python_api.exit_python(status)


def _free_what_counts() -> None:
    """Freeing the template's modules takes a second, and shows only in what they keep alive."""
    if destructors.are_due():
        gc.unfreeze()
    else:
        inherited.withhold_modules()


def finalize_what_is_left() -> None:
    """Saves what the end of the interpreter would, in a small part of the time."""
    left = _with_finalizers()
    for one in left:
        if isinstance(finalizer := type(one).__del__, FunctionType):
            with contextlib.suppress(Exception):
                finalizer(one)
    inherited.finalize()
    _close([*(one for one in left if issubclass(type(one), io.IOBase)), *inherited.files])


def close_wrapping_files() -> None:
    """Python may free a file before the one that writes to it, such as gzip's."""
    _close([one for one in _with_finalizers() if issubclass(type(one), io.IOBase)])


def _with_finalizers() -> list[Any]:
    """The newest first, since that may write to an older one. The template's are not listed."""
    found = finalizers.among(gc.get_objects())
    return [one for one in reversed(found) if type(one) is not Connection]


def _close(files: list[Any]) -> None:
    """One may write to another. Those like gzip's write their last bytes only as they close."""
    files = list(filter(finalizers.is_open_for_writing, files))
    wrappers = [file for file in files if type(file).__module__ != "_io"]
    for action, some in (("flush", files), ("close", wrappers), ("flush", files)):
        for file in some:
            with contextlib.suppress(Exception):
                getattr(file, action)()


def _join_threads(seconds: float) -> None:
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
