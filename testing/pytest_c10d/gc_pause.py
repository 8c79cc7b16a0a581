"""Keeps the garbage collector from running by itself for a while, unseen by tests."""

import gc
import os
from collections.abc import Callable

# By name, since the sampler uses these while a test may have mocked `gc`.
from gc import disable, enable, isenabled
from threading import Lock, RLock
from typing import NoReturn

_INTERVAL = 0.05
turn = RLock()
"""A thread of the runner holds it for the whole of its pause."""


class _Pause:
    """The state of the pause that is going on, if there is one."""

    is_on = False
    ends_enabled = True


def pause() -> bool:
    """Returns the argument for `resume`. It allocates nothing, which could start a collection."""
    if _Pause.is_on:
        return False
    _Pause.is_on, _Pause.ends_enabled = True, isenabled()
    disable()
    return True


def resume(has_paused: bool) -> None:
    if has_paused and _Pause.is_on:
        _Pause.is_on = False
        if _Pause.ends_enabled:
            enable()


def repeat_unnoticed(action: Callable[[], None]) -> NoReturn:
    """Calls `action` 20 times a second, and keeps the collector from running in this thread.

    A collection would run the test's finalizers here, and make its own `gc.collect()` do nothing.
    """
    # Unlike `time.sleep`, which from Python 3.13 calls audit hooks, this wait allocates nothing.
    wait, briefly = Lock().acquire, (True, _INTERVAL)
    while True:
        wait(*briefly)
        turn.acquire()
        has_paused = pause()
        action()
        resume(has_paused)
        turn.release()


def hide_pauses() -> None:
    """From now on, `gc.isenabled()` tells a test what it has set, even during a pause."""
    vars(gc).update(enable=_enable, disable=_disable, isenabled=_isenabled)
    if hasattr(os, "register_at_fork"):
        # A test's child has no thread that would end a pause.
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
