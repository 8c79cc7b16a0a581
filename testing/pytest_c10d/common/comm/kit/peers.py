"""How ranks tell each other things without the backend under test."""

import time
from collections.abc import Callable, Iterable

from pytest_c10d import World

LATE_SECONDS = 0.03
# Patience is counted in polls of a millisecond, so it stretches when the machine is busy.
PATIENCE = 3000
_POLLS_BEFORE_WAITING = 100


def eventually(condition: Callable[[], object], polls: int | None = None) -> bool:
    """Whether the condition comes true within so many polls. With None, the deadline decides."""
    while not condition():
        if polls is not None and (polls := polls - 1) < 0:
            return False
        time.sleep(0.001)
    return True


def wait_to_be_stopped(world: World) -> None:
    hear(world, "what nobody tells")


def tell(world: World, news: str, text: str = "") -> None:
    world.store.set(f"comm/{news}", text)


def heard(world: World, *news: str) -> bool:
    return bool(world.store.check([f"comm/{one}" for one in news]))


def hear(world: World, *news: str, polls: int | None = None) -> bool:
    if eventually(lambda: heard(world, *news), _POLLS_BEFORE_WAITING if polls is None else polls):
        return True
    if polls is None:
        # Slower than polling, but the runner can tell it from work if a peer has failed.
        world.store.wait([f"comm/{one}" for one in news])
    return polls is None


def share(
    world: World, topic: str, text: str, ranks: Iterable[int], polls: int | None = None
) -> dict[int, str] | None:
    """Each rank's text on a topic, or None if patience ran out."""
    news = {rank: f"{topic}/{rank}" for rank in ranks}
    tell(world, news[world.rank], text)
    if not hear(world, *news.values(), polls=polls):
        return None
    return {rank: world.store.get(f"comm/{one}").decode() for rank, one in news.items()}
