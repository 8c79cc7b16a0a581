"""The `run_ranks` fixture."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import pytest
from typing_extensions import Unpack

from ..marks.marker import RankKeywords
from . import launching
from .launching import Call, ScriptOutput

if TYPE_CHECKING:
    from ..training.recording import Recording

T = TypeVar("T")


class RunRanks:
    """Starts ranks from an ordinary test. This is the type of the `run_ranks` fixture.

    Each method starts `size` fresh processes, and raises `RankFailure` unless all of them succeed.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __call__(
        self, size: int, function: Callable[..., T], /, *args: Any, **keywords: Unpack[RankKeywords]
    ) -> list[T]:
        """Calls `function(world, *args)` on each rank, and returns the values in rank order."""
        __tracebackhide__ = True
        return launching.function(self._config, Call(size, function, args, dict(keywords)))

    def script(
        self,
        size: int,
        path: str | os.PathLike[str],
        /,
        *args: str | os.PathLike[str] | float,
        **keywords: Unpack[RankKeywords],
    ) -> list[ScriptOutput]:
        """Runs a file on each rank as torchrun would, and returns the outputs in rank order."""
        __tracebackhide__ = True
        return launching.script(self._config, Call(size, path, args, dict(keywords)))

    def record(
        self,
        size: int,
        program: Callable[..., object] | str | os.PathLike[str],
        /,
        *args: Any,
        steps: int | None = None,
        **keywords: Unpack[RankKeywords],
    ) -> "Recording":
        """Runs a function or a script unchanged, and records each of its optimizer steps.

        With `steps`, the program is stopped once it has taken that many.
        """
        __tracebackhide__ = True
        from . import recorded  # It imports torch.

        return recorded.record(self._config, Call(size, program, args, dict(keywords)), steps)

    def compare(
        self,
        size: int,
        program: Callable[..., object] | str | os.PathLike[str],
        /,
        *args: Any,
        like: int = 1,
        steps: int | None = None,
        rtol: float | None = None,
        ignore: Iterable[str] = (),
        **keywords: Unpack[RankKeywords],
    ) -> "Recording":
        """Fails unless a function or a script trains on `size` ranks as it does on `like` ranks.

        Both runs are changed as far as a fair comparison needs: dropout is turned off, for example.
        Each stops after `steps` optimizer steps. `rtol` is the relative difference to allow, in
        place of the measured noise, and `ignore` has the names of parameters, buffers or modules
        to leave out. The recording of the run on `size` ranks is returned.
        """
        __tracebackhide__ = True
        from . import recorded

        call = Call(size, program, args, dict(keywords))
        return recorded.compare(self._config, call, recorded.Like(like, (), steps, rtol, ignore))
