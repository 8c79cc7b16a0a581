"""Keeps the garbage collector from running by itself for a while.

It goes by the threshold, since tests use `gc.disable()` for their own ends.
"""

# By name, since the sampler uses these while a test may have mocked `gc`.
from gc import freeze, get_threshold, set_threshold
from threading import Lock

turn = Lock()
"""The runner's threads pause one at a time, since each one's `resume` ends any pause."""


def pause() -> int:
    """Gives what `resume` needs."""
    threshold = get_threshold()[0]
    set_threshold(0)
    return threshold


def resume(threshold: int) -> None:
    """A threshold that somebody has set since stays."""
    if threshold and get_threshold()[0] == 0:
        set_threshold(threshold)


def freeze_and_resume(threshold: int) -> None:
    """Ends a pause for start-up, whose objects no later collection need look through."""
    freeze()
    resume(threshold)
