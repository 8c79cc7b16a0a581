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
    """The type of the `run_ranks` fixture, which starts ranks from an ordinary test.

    Each method starts `size` fresh processes, and raises `RankFailure` unless all of them succeed.
    Each also takes the keywords of the `ranks` marker.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __call__(
        self, size: int, function: Callable[..., T], /, *args: Any, **keywords: Unpack[RankKeywords]
    ) -> list[T]:
        """Calls `function(world, *args)` on each rank, and returns the values in rank order.

        The function, its arguments and its values are pickled. A rank that dies or freezes on
        purpose gives `None`.
        """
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
        """Runs a file on each rank as torchrun would, and returns the outputs in rank order.

        The file runs as `__main__`, with `args` as its command line. Each rank has torchrun's
        variables, and the script makes its own group. A relative `path` is looked for in the
        current folder, and then beside the test.
        """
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
        """Runs a function or a script unchanged, and returns a `Recording` of its optimizer steps.

        A function runs as under `run_ranks`, and a script as under `run_ranks.script`. All ranks
        must be on one host.

        With `steps=N`, the program gets a `SystemExit` as it begins step N + 1. So it has done all
        that follows step N, such as saving. Inside DDP's `join()` it is not stopped.
        """
        __tracebackhide__ = True
        from . import recorded  # Imported late, since it imports torch.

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

        It returns the `Recording` of the run on `size` ranks. Both runs are changed as far as a
        fair comparison needs: dropout is turned off, for example. The program may be launched up to
        six times, each time in a private copy of the current folder.

        Each run stops after `steps` optimizer steps. `rtol` is the relative difference to allow, in
        place of the measured noise. `ignore` has the names of parameters, buffers or modules to
        leave out, in which `*` stands for any text.
        """
        __tracebackhide__ = True
        from . import recorded

        call = Call(size, program, args, dict(keywords))
        return recorded.compare(self._config, call, recorded.Like(like, (), steps, rtol, ignore))
