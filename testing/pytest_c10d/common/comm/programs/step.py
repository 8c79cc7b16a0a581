"""`Step` and `Program`, which describe a program of calls as data."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from ..kit.call import DEFINED_ON, REDUCTIONS, Call
from ..kit.scope import Scope


@dataclass(frozen=True)
class Step:
    """One call of a program, and how it is made."""

    call: Call
    group: tuple[int, ...] = ()
    """The members of the subgroup that makes the call. It is empty for the default group."""
    buffers: Literal["fresh", "reused", "dropped"] = "fresh"
    """Which tensors the call uses.

    "fresh" tensors are new. "reused" tensors are the last call's very tensors, resized to fit.
    "dropped" tensors are let go while the call is in flight, by every member but the call's root.
    """
    thread: bool = False
    """Whether a new thread makes the call."""
    then: Literal["go on", "wait", "wait backwards"] = "go on"
    """Whether the rank then waits for the calls in flight. The program's end always waits."""

    def but(self, **changes: Any) -> "Step":
        """Returns a copy with other values for fields of the step or of its call."""
        own = {name: changes.pop(name) for name in list(changes) if name in _FIELDS}
        return dataclasses.replace(self, call=self.call.but(**changes), **own)

    def is_within(self, scope: Scope, world_size: int) -> bool:
        """Tells whether the scope allows this step in a world of `world_size` ranks."""
        size = len(self.group) or world_size
        reused = self.buffers == "reused"
        is_usual = self.call.operation not in REDUCTIONS or self.call.dtype in DEFINED_ON["SUM"]
        return is_usual and scope.allows(
            self.call, size, in_subgroup=bool(self.group), reused=reused
        )

    def __repr__(self) -> str:
        call = ", ".join([repr(self.call.operation), *_unusual(self.call)])
        return f"Step({', '.join([f'Call({call})', *_unusual(self)])})"


_FIELDS = [field.name for field in dataclasses.fields(Step)]


@dataclass(frozen=True)
class Program:
    """A list of steps, and the number of ranks that the steps are for."""

    size: int
    steps: tuple[Step, ...]


def _unusual(value: Call | Step) -> list[str]:
    """Returns `name=value` for each field after the first that differs from its default."""
    given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value)[1:])
    return [f"{field.name}={one!r}" for field, one in given if one != field.default]
