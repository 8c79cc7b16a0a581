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
"""Past any interval up to a day, and no whole number of minutes or hours."""
_KEEP_REAL_TIME = ("_pytest.", "pytest_", "xdist.", "execnet.", "coverage.", "filelock.", "psutil")


class Clocks:
    """They stay replaced until the process ends."""

    def __init__(self) -> None:
        self.gained = 0
        clocks = {}
        for name in ("time", "monotonic", "perf_counter"):
            for spelling, per_second in ((name, 1), (f"{name}_ns", 10**9)):
                real = getattr(time, spelling)
                clocks[id(real)] = _Clock(self, real, per_second)
                setattr(time, spelling, clocks[id(real)])
        # For `from time import time`.
        for names in [getattr(one, "__dict__", {}) for one in list(sys.modules.values())]:
            if _is_the_programs(names):
                names.update({k: clocks[id(v)] for k, v in names.items() if id(v) in clocks})
        for name in ("now", "utcnow"):
            python_api.set_on_a_builtin_class(datetime.datetime, name, self._moved(name))

    def lead_for(self, caller: FrameType) -> int:
        return self.gained if self.gained and _is_the_programs(caller.f_globals) else 0

    def _moved(self, name: str) -> Any:
        real = vars(datetime.datetime)[name]

        def moved(cls: type, *args: Any, **kwargs: Any) -> Any:
            lead = datetime.timedelta(seconds=self.lead_for(sys._getframe(1)))
            return real.__get__(None, cls)(*args, **kwargs) + lead

        return classmethod(moved)


class _Clock:
    """No function, which would become a method where a class keeps it."""

    def __init__(self, clocks: Clocks, real: Callable[[], Any], per_second: int) -> None:
        self._clocks, self._real, self._per_second = clocks, real, per_second
        self.__name__ = real.__name__

    def __call__(self) -> Any:
        caller = sys._getframe().f_back
        return self._real() + (self._clocks.lead_for(caller) * self._per_second if caller else 0)


def _is_the_programs(names: Any) -> bool:
    """Of a module's globals."""
    path, module = names.get("__file__"), str(names.get("__name__"))
    owner = lines.owner_of(path) if isinstance(path, str) else None
    return owner == "user" or (owner == "library" and not module.startswith(_KEEP_REAL_TIME))
