"""Moves the clocks that a program reads, and leaves real time to Python, torch and pytest."""

import datetime
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._compat import python_api
from ..tracing import lines

JUMP = 25 * 3600 + 67
"""The seconds that the clocks gain in one jump.

A jump is longer than any interval up to a day, and is no whole number of minutes or hours.
"""
_KEEP_REAL_TIME = ("_pytest.", "pytest_", "xdist.", "execnet.", "coverage.", "filelock.", "psutil")


class Clocks:
    """The replacements for the clocks of `time` and `datetime`.

    They stay until the process ends.
    """

    def __init__(self) -> None:
        self.gained = 0
        """The seconds by which the program's clocks are ahead of real time."""
        clocks = {}
        for name in ("time", "monotonic", "perf_counter"):
            for spelling, per_second in ((name, 1), (f"{name}_ns", 10**9)):
                real = getattr(time, spelling)
                clocks[id(real)] = _Clock(self, real, per_second)
                setattr(time, spelling, clocks[id(real)])
        # Modules that have run `from time import time` hold the real clocks under their own names.
        for names in [getattr(one, "__dict__", {}) for one in list(sys.modules.values())]:
            if _is_the_programs(names):
                names.update({k: clocks[id(v)] for k, v in names.items() if id(v) in clocks})
        for name in ("now", "utcnow"):
            python_api.set_on_a_builtin_class(datetime.datetime, name, self._moved(name))

    def lead_for(self, caller: FrameType) -> int:
        """Returns the seconds to add to a clock that `caller` reads. Only the program gets any."""
        return self.gained if self.gained and _is_the_programs(caller.f_globals) else 0

    def _moved(self, name: str) -> Any:
        real = vars(datetime.datetime)[name]

        def moved(cls: type, *args: Any, **kwargs: Any) -> Any:
            lead = datetime.timedelta(seconds=self.lead_for(sys._getframe(1)))
            return real.__get__(None, cls)(*args, **kwargs) + lead

        return classmethod(moved)


class _Clock:
    """The replacement for one clock function of `time`.

    It is an object, since a Python function would become a method where a class stores it.
    """

    def __init__(self, clocks: Clocks, real: Callable[[], Any], per_second: int) -> None:
        self._clocks = clocks
        self._real = real
        self._per_second = per_second
        self.__name__ = real.__name__

    def __call__(self) -> Any:
        caller = sys._getframe().f_back
        now = self._real()
        lead = self._clocks.lead_for(caller) if caller else 0
        return now + lead * self._per_second


def _is_the_programs(names: Any) -> bool:
    """Tells whether the module with the globals `names` is part of the program under test."""
    path = names.get("__file__")
    module = str(names.get("__name__"))
    owner = lines.owner_of(path) if isinstance(path, str) else None
    return owner == "user" or (owner == "library" and not module.startswith(_KEEP_REAL_TIME))
