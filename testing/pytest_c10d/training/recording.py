"""What `run_ranks.record` returns."""

from __future__ import annotations

import pickle
import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import comparing, pairing, steps, traffic, wording
from .records import RecordedCall


class Folder:
    """Holds a run's tensors, and is removed once no recording needs it."""

    def __init__(self, path: Path) -> None:
        path.mkdir()
        self.path, self.remove = path, weakref.finalize(self, shutil.rmtree, path, True)


class Recording:
    """Each optimizer step of a run, and its calls. The tensors stay on disk."""

    def __init__(
        self,
        taken: Sequence[steps.Step],
        calls: list[RecordedCall],
        results: list[Any],
        folders: Sequence[Folder],
    ) -> None:
        """Tests do not make one. `run_ranks.record` does."""
        self._steps, self._folders = taken, folders
        self.calls = calls
        """Each rank's calls in order, rank after rank."""
        self.results = results
        """What `run_ranks` or `run_ranks.script` would have returned. Of a sum, the last run's."""

    def assert_trains_like(
        self, reference: Recording, *, rtol: float | None = None, ignore: Iterable[str] = ()
    ) -> None:
        """Fail at the first step that differs, and say in what way."""
        __tracebackhide__ = True
        if not isinstance(reference, Recording):
            raise TypeError(f"the reference must come from run_ranks.record; got {reference!r:.80}")
        if rtol is not None and not (type(rtol) in (int, float) and 0 <= rtol < float("inf")):
            raise ValueError(f"rtol is {rtol!r}; give a number from 0 up, such as 1e-3")
        both = (self._steps, reference._steps)
        found = comparing.first_difference(*both, rtol, _patterns(ignore, [*both[0], *both[1]]))
        if found:
            raise AssertionError(wording.describe(found, *both))

    def traffic(self, step: int | None = None) -> str:
        """Each rank's calls and bytes by group, operation and dtype, for the run or one step."""
        if step is not None and not (type(step) is int and 1 <= step <= len(self._steps)):
            raise ValueError(
                f"step is {step!r}; steps count from 1, and there are {len(self._steps)}"
            )
        return traffic.table(call for call in self.calls if step in (None, call.step))

    def __add__(self, later: Recording) -> Recording:
        """The two runs end to end, as a job and its resume."""
        if not isinstance(later, Recording):
            return NotImplemented
        calls = self.calls + steps.shifted(later.calls, len(self._steps))
        folders = (*self._folders, *later._folders)
        return Recording([*self._steps, *later._steps], calls, later.results, folders)

    def __repr__(self) -> str:
        return f"<Recording of {len(self._steps)} steps>"


def read(folder: Folder, results: list[Any]) -> Recording:
    logs = [list(_records_in(folder.path / f"{rank}.log")) for rank in range(len(results))]
    return Recording(*steps.assemble(logs), results, [folder])


def _records_in(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.peek():
            yield pickle.load(file)


def _patterns(ignore: Iterable[str], taken: Sequence[steps.Step]) -> list[str]:
    texts = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"ignore is {ignore!r}; give names of parameters or modules")
    patterns = [one.strip() for text in texts for one in text.split(",") if one.strip()]
    names = dict.fromkeys(name for step in taken for one in step.parameters for name in one.names)
    for pattern in patterns if names else ():
        if not any(pairing.is_named(name, pattern) for name in names):
            raise ValueError(
                f"ignore has {pattern!r}, which names no parameter of {pairing.listed(list(names))}"
            )
    return patterns
