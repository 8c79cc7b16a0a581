"""Pauses automatic garbage collection while a thread of the runner works, unseen by tests."""

import gc
import os
from collections.abc import Callable

# These are imported by name, since the sampler uses them while a test may have mocked `gc`.
from gc import disable, enable, isenabled
from threading import Lock, RLock
from typing import NoReturn

_INTERVAL = 0.05
turn = RLock()
"""The lock that a thread of the runner holds for the whole of its pause."""


class _Pause:
    """The state of the pause that is going on, if there is one."""

    is_on = False
    """Whether collection is paused now."""
    ends_enabled = True
    """Whether collection is to be enabled when the pause ends."""


def pause() -> bool:
    """Pauses automatic collection, and tells whether this call began the pause.

    Pass the result to `resume`. This function allocates nothing, since an allocation could start a
    collection.
    """
    if _Pause.is_on:
        return False
    was_enabled = isenabled()
    _Pause.is_on = True
    _Pause.ends_enabled = was_enabled
    disable()
    return True


def resume(has_paused: bool) -> None:
    """Ends the pause, if the matching call of `pause` began it."""
    if has_paused and _Pause.is_on:
        _Pause.is_on = False
        if _Pause.ends_enabled:
            enable()


def repeat_unnoticed(action: Callable[[], None]) -> NoReturn:
    """Calls `action` 20 times a second, and keeps the collector from running in this thread.

    A collection would run the test's finalizers in this thread, and meanwhile the test's own
    `gc.collect()` would do nothing.
    """
    # Unlike `time.sleep`, which from Python 3.13 calls audit hooks, this wait allocates nothing.
    wait = Lock().acquire
    briefly = (True, _INTERVAL)
    while True:
        wait(*briefly)
        turn.acquire()
        has_paused = pause()
        action()
        resume(has_paused)
        turn.release()


def hide_pauses() -> None:
    """Patches `gc` so that `gc.isenabled()` tells a test what it has set, even during a pause."""
    vars(gc).update(enable=_enable, disable=_disable, isenabled=_isenabled)
    if hasattr(os, "register_at_fork"):
        # A fork waits for the pause to end, since the child would have no thread to end it.
        os.register_at_fork(
            before=lambda: turn.acquire(),
            after_in_parent=lambda: turn.release(),
            after_in_child=_renew_turn,
        )


def _enable() -> None:
    with turn:
        _Pause.ends_enabled = True
        if not _Pause.is_on:
            enable()


def _disable() -> None:
    with turn:
        _Pause.ends_enabled = False
        disable()


def _isenabled() -> bool:
    with turn:
        return _Pause.ends_enabled if _Pause.is_on else isenabled()


def _renew_turn() -> None:
    global turn
    turn = RLock()
