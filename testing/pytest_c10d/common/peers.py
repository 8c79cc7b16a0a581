"""Messages and barriers that keep ranks in step, without the backend or the store under test."""

import time
from collections.abc import Callable, Iterable

from .. import World

PATIENCE = 3.0
"""The number of seconds by which a call or a peer may be overdue."""
TICK = 0.01
_QUICK_TICK = 0.001
_SECONDS_OF_POLLING = 0.1


def eventually(holds: Callable[[float], object], seconds: float, tick: float = TICK) -> bool:
    """Polls `holds` for about `seconds`, and tells whether it became true.

    `holds` is given the length of a tick, and may block for that long. The ticks are counted and
    the clock is not read, so a machine that starves its processes gets more time.
    """
    return any(holds(tick) for _ in range(round(seconds / tick) + 1))


def soon(condition: Callable[[], object], seconds: float) -> bool:
    """Polls a non-blocking condition for about `seconds`, and tells whether it became true."""

    def holds(tick: float) -> bool:
        if condition():
            return True
        time.sleep(tick)
        return False

    return eventually(holds, seconds, _QUICK_TICK)


def tell(world: World, news: str, text: str = "") -> None:
    """Publishes a message named `news`, with an optional text, to all the ranks."""
    world.store.set(f"news/{news}", text)


def heard(world: World, *news: str) -> bool:
    """Tells whether all of these messages have been published, without waiting."""
    return bool(world.store.check([f"news/{one}" for one in news]))


def hear(world: World, *news: str, seconds: float | None = None) -> bool:
    """Waits for all of these messages, and tells whether they arrived in time.

    With no `seconds`, only the test's deadline ends the wait.
    """
    if soon(lambda: heard(world, *news), seconds or _SECONDS_OF_POLLING):
        return True
    if seconds is None:
        # Waiting in the store is slower than polling. But if a peer has failed, the runner can
        # then tell that this rank only waits.
        world.store.wait([f"news/{one}" for one in news])
    return seconds is None


def share(
    world: World,
    topic: str,
    text: str = "",
    among: Iterable[int] = (),
    *,
    seconds: float | None = None,
    own: int | None = None,
) -> dict[int, str] | None:
    """Publishes this rank's text on a topic, and returns every rank's text, by rank.

    The result is None if time ran out. `among` limits the exchange to those ranks. A thread that
    takes part in place of a rank gives its number as `own`.
    """
    news = {rank: f"{topic}/{rank}" for rank in among or range(world.size)}
    tell(world, news[world.rank if own is None else own], text)
    if not hear(world, *news.values(), seconds=seconds):
        return None
    return {rank: world.store.get(f"news/{one}").decode() for rank, one in news.items()}


def meet(world: World, place: str) -> None:
    """Waits until every rank has reached the barrier named `place`."""
    share(world, f"meet/{place}")


def wait_to_be_stopped(world: World) -> None:
    """Blocks until the runner stops this rank, by waiting for a message that nobody sends."""
    hear(world, "what nobody tells")
