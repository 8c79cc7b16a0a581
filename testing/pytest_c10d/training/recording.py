"""The `Recording` that `run_ranks.record` returns, and the functions that read and compare one."""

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
    """The folder of a run's tensors, which is removed once no recording needs it."""

    def __init__(self, path: Path) -> None:
        path.mkdir()
        self.path = path
        self.remove = weakref.finalize(self, shutil.rmtree, path, True)


class Recording:
    """The optimizer steps and the distributed calls of one run of a training program.

    `run_ranks.record` and `run_ranks.compare` return a recording. Tests do not make one themselves.
    For each step it has the parameters before and after, their gradients, the optimizer's state and
    settings, and the modules' buffers. The tensors stay on disk, in pytest's temp folder, and are
    removed with the recording.
    """

    def __init__(
        self,
        taken: Sequence[steps.Step],
        calls: list[RecordedCall],
        results: list[Any],
        folders: Sequence[Folder],
        tell: Callable[[str], None],
    ) -> None:
        self._steps = taken
        self._folders = folders
        # `tell` adds a line to pytest's summary.
        self._tell = tell
        self.calls: list[RecordedCall] = calls
        """The run's distributed calls, as a list of `RecordedCall`.

        Rank 0's calls come first, in the order in which it made them, then rank 1's, and so on.
        """
        self.results: list[Any] = results
        """What `run_ranks` or `run_ranks.script` would have returned, in rank order.

        A function that `steps` has stopped gives `None`. A sum of recordings has the results of its
        last run.
        """

    def assert_trains_like(
        self, reference: Recording, *, rtol: float | None = None, ignore: Iterable[str] = ()
    ) -> None:
        """Raises `AssertionError` at the first step in which this run differs from `reference`.

        The message says what differs, and what usually causes that. If the runs cannot be compared,
        as when they saw different samples, the test fails as NOT CHECKED. A pass names what it has
        left out in pytest's summary.

        `rtol` is the relative difference to allow, in place of the noise that is measured in the
        two runs. `ignore` has the names of parameters, buffers or modules to leave out, in which
        `*` stands for any text.
        """
        __tracebackhide__ = True
        if not isinstance(reference, Recording):
            raise TypeError(f"the reference must come from run_ranks.record; got {reference!r:.80}")
        conclude(outcome_of(self, reference, checked_rtol(rtol), patterns(ignore)), self, reference)

    def traffic(self, step: int | None = None) -> str:
        """Returns a table of each rank's calls and bytes, by group, operation and dtype.

        The table covers the whole run, unless `step` is given. Steps count from 1, and `step=2`
        covers the calls from the end of step 1 to the end of step 2. The text is the same on every
        run, so a test can compare it with an expected table.
        """
        if step is not None and not (type(step) is int and 1 <= step <= len(self._steps)):
            raise ValueError(
                f"step is {step!r}; steps count from 1, and there are {len(self._steps)}"
            )
        return traffic.table(call for call in self.calls if step in (None, call.step))

    def __add__(self, later: Recording) -> Recording:
        """Returns a recording of this run followed by `later`, such as a job and its resume.

        In `first + second`, the steps of `second` are numbered on from the last step of `first`.
        """
        if not isinstance(later, Recording):
            return NotImplemented
        calls = self.calls + steps.shifted(later.calls, len(self._steps))
        folders = (*self._folders, *later._folders)
        return Recording([*self._steps, *later._steps], calls, later.results, folders, self._tell)

    def __getitem__(self, part: slice) -> Recording:
        """Returns a recording of some of the steps, with their calls.

        Steps are selected as by any Python slice, so `recording[:2]` has the first two. They are
        numbered from 1 again. A single index or a stride raises `TypeError`.
        """
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError(f"a Recording takes a slice with no stride, as in [:2]; got {part!r}")
        start, stop, _ = part.indices(len(self._steps))
        numbers: set[int | None] = set(range(start + 1, stop + 1))
        if stop == len(self._steps):
            # The calls after the last step belong to a slice that reaches the end.
            numbers.add(None)
        calls = steps.shifted([call for call in self.calls if call.step in numbers], -start)
        return Recording(self._steps[part], calls, self.results, self._folders, self._tell)

    def __repr__(self) -> str:
        return f"<Recording of {len(self._steps)} steps>"


def read(folder: Folder, results: list[Any], tell: Callable[[str], None]) -> Recording:
    """Makes a recording from the logs that the ranks of a launch have written in `folder`."""
    logs = [list(_records_in(folder.path / f"{rank}.log")) for rank in range(len(results))]
    return Recording(*steps.assemble(logs, str(folder.path)), results, [folder], tell)


def steps_of(recording: Recording) -> Sequence[steps.Step]:
    return recording._steps  # noqa: SLF001


def outcome_of(
    run: Recording, reference: Recording, rtol: float | None, ignore: Sequence[str]
) -> Outcome:
    """Compares two recordings. It raises `ValueError` if a pattern of `ignore` matches no name."""
    both = (steps_of(run), steps_of(reference))
    taken = [*both[0], *both[1]]
    names = dict.fromkeys(name for step in taken for one in step.parameters for name in one.names)
    names |= dict.fromkeys(name for step in taken for name in step.others)
    for pattern in ignore:
        if names and not any(pairing.is_named(name, pattern) for name in names):
            raise ValueError(
                f"ignore has {pattern!r}, which names no parameter of {pairing.listed(list(names))}"
            )
    return comparing.compare(*both, rtol, ignore)


def conclude(outcome: Outcome, run: Recording, reference: Recording | None) -> None:
    """Raises if the runs differ or were not checked, and else reports what the pass leaves out."""
    __tracebackhide__ = True
    if found := outcome.difference:
        text = wording.describe(found, steps_of(run), steps_of(reference) if reference else ())
        if found.is_a_fault:
            raise AssertionError(text)
        raise NotChecked(wording.reason(found), text)
    for what in outcome.not_compared:
        run._tell(f"{wording.NOT_COMPARED}{what}")  # noqa: SLF001


def checked_rtol(rtol: float | None) -> float | None:
    """Returns `rtol`, and raises `ValueError` unless it is None or a finite number from 0 up."""
    if rtol is not None and not (type(rtol) in (int, float) and 0 <= rtol < float("inf")):
        raise ValueError(f"rtol is {rtol!r}; give a number from 0 up, such as 1e-3")
    return rtol


def patterns(ignore: Iterable[str]) -> list[str]:
    """Returns the patterns in `ignore`, each of whose strings may have several between commas."""
    texts = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"ignore is {ignore!r}; give names of parameters or modules")
    return [one.strip() for text in texts for one in text.split(",") if one.strip()]


def _records_in(path: Path) -> Iterator[Any]:
    # A script that never imports torch has written no log.
    path.touch()
    with path.open("rb") as file:
        while file.peek():
            yield pickle.load(file)
