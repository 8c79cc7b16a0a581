"""What `run_ranks.record` returns."""

from __future__ import annotations

import pickle
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import NotChecked
from . import comparing, pairing, steps, traffic, wording
from .differences import Outcome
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
        tell: Callable[[str], None],
    ) -> None:
        """Tests do not make one. `run_ranks.record` does. `tell` adds a line to the summary."""
        self._steps = taken
        self._folders = folders
        self._tell = tell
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
        conclude(outcome_of(self, reference, checked_rtol(rtol), patterns(ignore)), self, reference)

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
        return Recording([*self._steps, *later._steps], calls, later.results, folders, self._tell)

    def __getitem__(self, part: slice) -> Recording:
        """Some of the steps, counted as Python's slices are: `[:2]` has the first two."""
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError(f"a Recording takes a slice with no stride, as in [:2]; got {part!r}")
        start, stop, _ = part.indices(len(self._steps))
        # The calls after the last step go with that.
        numbers = {*range(start + 1, stop + 1), *([None] if stop == len(self._steps) else [])}
        calls = steps.shifted([call for call in self.calls if call.step in numbers], -start)
        return Recording(self._steps[part], calls, self.results, self._folders, self._tell)

    def __repr__(self) -> str:
        return f"<Recording of {len(self._steps)} steps>"


def read(folder: Folder, results: list[Any], tell: Callable[[str], None]) -> Recording:
    logs = [list(_records_in(folder.path / f"{rank}.log")) for rank in range(len(results))]
    return Recording(*steps.assemble(logs, str(folder.path)), results, [folder], tell)


def steps_of(recording: Recording) -> Sequence[steps.Step]:
    return recording._steps  # noqa: SLF001


def outcome_of(
    run: Recording, reference: Recording, rtol: float | None, ignore: Sequence[str]
) -> Outcome:
    both = (steps_of(run), steps_of(reference))
    taken = [*both[0], *both[1]]
    names = dict.fromkeys(name for step in taken for one in step.parameters for name in one.names)
    names |= dict.fromkeys(name for step in taken for name in step.others)
    for pattern in ignore if names else ():
        if not any(pairing.is_named(name, pattern) for name in names):
            raise ValueError(
                f"ignore has {pattern!r}, which names no parameter of {pairing.listed(list(names))}"
            )
    return comparing.compare(*both, rtol, ignore)


def conclude(outcome: Outcome, run: Recording, reference: Recording | None) -> None:
    """Raises if the runs differ or were not checked, and else tells what the pass leaves out."""
    __tracebackhide__ = True
    if found := outcome.difference:
        text = wording.describe(found, steps_of(run), steps_of(reference) if reference else ())
        if found.is_a_fault:
            raise AssertionError(text)
        raise NotChecked(wording.reason(found), text)
    for what in outcome.not_compared:
        run._tell(f"{wording.NOT_COMPARED}{what}")  # noqa: SLF001


def checked_rtol(rtol: float | None) -> float | None:
    if rtol is not None and not (type(rtol) in (int, float) and 0 <= rtol < float("inf")):
        raise ValueError(f"rtol is {rtol!r}; give a number from 0 up, such as 1e-3")
    return rtol


def patterns(ignore: Iterable[str]) -> list[str]:
    texts = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"ignore is {ignore!r}; give names of parameters or modules")
    return [one.strip() for text in texts for one in text.split(",") if one.strip()]


def _records_in(path: Path) -> Iterator[Any]:
    # A script that never imports torch has none.
    path.touch()
    with path.open("rb") as file:
        while file.peek():
            yield pickle.load(file)
