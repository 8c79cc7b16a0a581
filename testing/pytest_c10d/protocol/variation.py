"""The variations of a shaken test: ways in which one run is made to differ, as on a cluster."""

import re
from typing import Literal, NamedTuple

LONGEST_HOLD = 1.5
"""The most seconds for which a late rank is held at one place, while its peers sleep or work."""
START = "start"
_NAME = re.compile(
    r"(?P<kind>late|thread|clock|seed)-(?P<number>\d{1,4})(@(?P<where>.+?))?(/(?P<ms>\d{1,6})ms)?",
    re.IGNORECASE,
)


class Variation(NamedTuple):
    """One way in which a run is made to differ.

    The plain variation changes nothing, and only notes what the other variations need to know.
    """

    kind: Literal["plain", "late", "thread", "clock", "seed"] = "plain"
    number: int = 0
    """The rank that is affected, or for the kind "seed" the number of the other seed."""
    where: tuple[str, ...] = ()
    """The only places at which a late rank is held, or empty for all places.

    For the kind "thread" it has the name of the late thread.
    """
    hold: float = LONGEST_HOLD

    @property
    def name(self) -> str:
        """The name that reports show and `parse` reads, such as "late-0"."""
        where = f"@{'+'.join(self.where)}" if self.where else ""
        hold = f"/{self.hold * 1000:.0f}ms" if self.hold != LONGEST_HOLD else ""
        return f"{self.kind}-{self.number}{where}{hold}"

    @property
    def holds(self) -> bool:
        """Tells whether the variation holds back a rank or a thread."""
        return self.kind in ("late", "thread")


def parse(name: str) -> Variation:
    """Returns the variation with this name, and raises ValueError if the name is not valid."""
    if not (found := _NAME.fullmatch(name)):
        raise ValueError("give the name that a shaken failure has shown, such as late-0 or seed-1")
    kind = found["kind"].lower()
    where = found["where"]
    if (kind == "thread") != bool(where) and kind != "late":
        raise ValueError(f"a variation of the {kind} takes {'no' if where else 'an'} @NAME")
    places: tuple[str, ...] = ()
    if where:
        places = tuple(where.split("+")) if kind == "late" else (where,)
    hold = int(found["ms"]) / 1000 if found["ms"] else LONGEST_HOLD
    return Variation(kind, int(found["number"]), places, hold)  # type: ignore[arg-type]


class Shake(NamedTuple):
    """Tells a rank to apply a variation."""

    variation: Variation
    folder: str
    """The folder in which the ranks of one launch see each other's state, and leave their notes."""
    seconds: float
    """The time that all holds together may take. The deadline has been extended by as much."""
