"""How ranks keep in step, without the backend or the store under test."""

import time
from collections.abc import Callable, Iterable

from .. import World

PATIENCE = 3.0
"""How many seconds overdue a call or a peer may be."""
TICK = 0.01
_QUICK_TICK = 0.001
_SECONDS_OF_POLLING = 0.1


def eventually(holds: Callable[[float], object], seconds: float, tick: float = TICK) -> bool:
    """Poll `holds`, which may block for the time that it is given.

    This counts ticks and not the clock, so a machine that starves its processes gets longer.
    """
    return any(holds(tick) for _ in range(round(seconds / tick) + 1))


def soon(condition: Callable[[], object], seconds: float) -> bool:
    """`eventually`, for a condition that does not block."""

    def holds(tick: float) -> bool:
        if condition():
            return True
        time.sleep(tick)
        return False

    return eventually(holds, seconds, _QUICK_TICK)


def tell(world: World, news: str, text: str = "") -> None:
    world.store.set(f"news/{news}", text)


def heard(world: World, *news: str) -> bool:
    return bool(world.store.check([f"news/{one}" for one in news]))


def hear(world: World, *news: str, seconds: float | None = None) -> bool:
    """Whether every message arrives in time. With no `seconds`, the test's deadline decides."""
    if soon(lambda: heard(world, *news), seconds or _SECONDS_OF_POLLING):
        return True
    if seconds is None:
        # Slower than polling, but the runner can tell it from work if a peer has failed.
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
    """Everybody's text on a topic, or None if time ran out. A thread gives its `own` number."""
    news = {rank: f"{topic}/{rank}" for rank in among or range(world.size)}
    tell(world, news[world.rank if own is None else own], text)
    if not hear(world, *news.values(), seconds=seconds):
        return None
    return {rank: world.store.get(f"news/{one}").decode() for rank, one in news.items()}


def meet(world: World, place: str) -> None:
    """A barrier."""
    share(world, f"meet/{place}")


def wait_to_be_stopped(world: World) -> None:
    hear(world, "what nobody tells")
