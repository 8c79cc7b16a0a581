"""One way in which a run is made to differ, as it would on a cluster."""

import re
from typing import Literal, NamedTuple

LONGEST_HOLD = 1.5
"""For how many seconds of its peers' sleep or work a rank is held at one place."""
START = "start"
_NAME = re.compile(
    r"(?P<kind>late|thread|clock|seed)-(?P<number>\d{1,4})(@(?P<where>.+?))?(/(?P<ms>\d{1,6})ms)?",
    re.IGNORECASE,
)


class Variation(NamedTuple):
    """A plain one changes nothing, and only notes what the others need to know."""

    kind: Literal["plain", "late", "thread", "clock", "seed"] = "plain"
    number: int = 0
    """The rank, or which of the other seeds."""
    where: tuple[str, ...] = ()
    """The only places at which a rank is held, if not all. Or the name of the late thread."""
    hold: float = LONGEST_HOLD

    @property
    def name(self) -> str:
        where = f"@{'+'.join(self.where)}" if self.where else ""
        hold = f"/{self.hold * 1000:.0f}ms" if self.hold != LONGEST_HOLD else ""
        return f"{self.kind}-{self.number}{where}{hold}"

    @property
    def holds(self) -> bool:
        return self.kind in ("late", "thread")


def parse(name: str) -> Variation:
    if not (found := _NAME.fullmatch(name)):
        raise ValueError("give the name that a shaken failure has shown, such as late-0 or seed-1")
    kind, where = found["kind"].lower(), found["where"]
    if (kind == "thread") != bool(where) and kind != "late":
        raise ValueError(f"a variation of the {kind} takes {'no' if where else 'an'} @NAME")
    places = tuple(where.split("+") if kind == "late" else [where]) if where else ()
    hold = int(found["ms"]) / 1000 if found["ms"] else LONGEST_HOLD
    return Variation(kind, int(found["number"]), places, hold)  # type: ignore[arg-type]


class Shake(NamedTuple):
    """Tells a rank to apply a variation."""

    variation: Variation
    folder: str
    """Where the ranks of one launch see each other's state, and leave their notes."""
    seconds: float
    """For all holds together. The deadline has been extended by as much."""
