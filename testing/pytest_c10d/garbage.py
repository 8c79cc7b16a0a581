"""Keeps the garbage collector from running by itself for a while.

It goes by the threshold, since tests use `gc.disable()` for their own ends.
"""

# By name, since the sampler uses these while a test may have mocked `gc`.
from gc import freeze, get_threshold, set_threshold
from threading import Lock

turn = Lock()
"""The runner's threads pause one at a time, since each one's `resume` ends any pause."""
_NEVER = (0,)
_last_read: list[tuple[int, ...]] = [get_threshold()]


def pause() -> int:
    """Gives what `resume` needs. It allocates nothing, since that could start a collection."""
    # Python keeps the tuple that this frees, and uses it for the next answer.
    _last_read[0] = ()
    _last_read[0] = get_threshold()
    set_threshold(*_NEVER)
    return _last_read[0][0]


def resume(threshold: int) -> None:
    """A threshold that somebody has set since stays."""
    if threshold and get_threshold()[0] == 0:
        set_threshold(threshold)


def freeze_and_resume(threshold: int) -> None:
    """Ends a pause for start-up, whose objects no later collection need look through."""
    freeze()
    resume(threshold)
