"""Keeps the garbage collector from running by itself for a while.

It goes by the threshold, since tests use `gc.disable()` for their own ends.
"""

import gc


def pause() -> int:
    """Gives what `resume` needs."""
    threshold = gc.get_threshold()[0]
    gc.set_threshold(0)
    return threshold


def resume(threshold: int) -> None:
    """A threshold that somebody has set since stays."""
    if gc.get_threshold()[0] == 0:
        gc.set_threshold(threshold)


def freeze_and_resume(threshold: int) -> None:
    """Ends a pause for start-up, whose objects no later collection need look through."""
    gc.freeze()
    resume(threshold)
