"""The `run_ranks` fixture."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from . import launching
from .launching import Call, Output

if TYPE_CHECKING:
    from ..training.recording import Recording

FunctionOrScript = Callable[..., Any] | str | os.PathLike[str]


class RunRanks:
    """The value of the `run_ranks` fixture."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __call__(
        self, size: int, function: Callable[..., Any], /, *args: Any, **keywords: Any
    ) -> list[Any]:
        """Call `function(world, *args)` on fresh ranks, and give their values in rank order."""
        __tracebackhide__ = True
        return launching.function(self._config, Call(size, function, args, keywords))

    def script(
        self, size: int, path: str | os.PathLike[str], /, *args: object, **keywords: Any
    ) -> list[Output]:
        """Run a file as `__main__` on fresh ranks, as torchrun would."""
        __tracebackhide__ = True
        return launching.script(self._config, Call(size, path, args, keywords))

    def record(
        self,
        size: int,
        program: FunctionOrScript,
        /,
        *args: Any,
        steps: int | None = None,
        **keywords: Any,
    ) -> "Recording":
        """Run a function or a script as the others do, and keep each of its optimizer steps.

        With `steps`, the program is stopped once it has taken so many.
        """
        __tracebackhide__ = True
        from . import recorded  # It imports torch.

        return recorded.record(self._config, Call(size, program, args, keywords), steps)

    def compare(
        self,
        size: int,
        program: FunctionOrScript,
        /,
        *args: Any,
        like: int = 1,
        steps: int | None = None,
        rtol: float | None = None,
        ignore: Iterable[str] = (),
        **keywords: Any,
    ) -> "Recording":
        """Fail unless the program trains on `size` ranks as it does on `like`.

        Both runs are changed as far as a fair comparison needs. It gives the tested run.
        """
        __tracebackhide__ = True
        from . import recorded

        call = Call(size, program, args, keywords)
        return recorded.compare(self._config, call, recorded.Like(like, (), steps, rtol, ignore))
