"""The launches of `run_ranks.record` and `run_ranks.compare`."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import pytest

from ..controller.hooks import HOOKS
from ..controller.telling.rerun import FRONT_END
from ..early.writes import SANDBOX
from ..errors import NotChecked
from ..marks.options import seed_of
from ..protocol.text import count_ranks
from ..tracing.files.sandbox import Sandbox
from ..training import fair, recording
from ..training.recording import Recording
from ..training.records import Request, Terms
from ..unpatched import Real
from . import launching
from .launching import Call

_ABOUT_FILES = (
    "A compared launch has changed settings, so it may not overwrite your files, nor read what "
    "another has written. Give the program a relative path, which leads into a private copy of the "
    "current folder, or a new folder."
)
_TITLES = {
    "run": "On {}:",
    "probe": "One step on {}, to see how much it loads:",
    "reference": "The reference, on {}:",
}


class Like(NamedTuple):
    """The size and arguments of a comparison's reference, and the options of the comparison."""

    size: int
    args: tuple[str, ...] = ()
    """Further arguments for the reference alone, which follow those of the tested run."""
    steps: int | None = None
    rtol: float | None = None
    ignore: Iterable[str] = ()


def record(
    config: pytest.Config, call: Call, steps: int | None, terms: Terms | None = None
) -> Recording:
    """Launches the call's program once, and returns the recording of its training.

    With `terms`, the ranks change the program for a fair comparison.
    """
    __tracebackhide__ = True
    if steps is not None:
        _check_count("steps", steps)
    hooks = config.stash[HOOKS]
    pools = hooks.controller.pools
    if pools.leader and pools.leader.cluster.hosts(len(pools.leader.cluster.positions)) > 1:
        pytest.fail("run_ranks.record needs all ranks on one host", pytrace=False)

    def tell(text: str) -> None:
        pools.notes.append(f"{hooks.current.nodeid}: {text}" if hooks.current else text)

    pools.workspace.make_folders()
    folder = recording.Folder(pools.workspace.new_path("recording"))
    request = Request(str(folder.path), seed_of(config) % 2**32, steps, terms)
    launch = launching.function if callable(call.program) else launching.script
    try:
        results = launch(config, call._replace(recording=request))
        return recording.read(folder, results, tell)[:steps]
    except BaseException:
        folder.remove()
        raise


def compare(
    config: pytest.Config, call: Call, like: Like, say: Callable[[str], None] = print
) -> Recording:
    """Compares the call's program with its reference, and returns the tested run's recording.

    It raises if the runs differ or were not checked. `say` gets the text that is meant for the
    user.
    """
    __tracebackhide__ = True
    _check_count("like", like.size)
    rtol = recording.checked_rtol(like.rtol)
    ignore = recording.patterns(like.ignore)
    keywords = {name: value for name, value in call.keywords.items() if name != "nodes"}
    if call.keywords.get("nodes"):
        keywords["torchrun_env"] = True
    reference = Call(like.size, call.program, (*call.args, *like.args), keywords)
    since = Real.time()

    def launch(role: fair.Role, terms: Terms) -> Recording:
        __tracebackhide__ = True
        own = call if role == "run" else reference
        if FRONT_END in config.stash:
            say(_TITLES[role].format(count_ranks(own.size)))
        return _record_apart(config, own, 1 if role == "probe" else like.steps, terms, since)

    compared = fair.compare(
        launch, functools.partial(recording.outcome_of, rtol=rtol, ignore=ignore), like.size
    )
    if compared.changes:
        say("\n  ".join(["For a fair comparison:", *compared.changes]))
    recording.conclude(compared.outcome, compared.run, compared.reference)
    return compared.run


def _record_apart(
    config: pytest.Config, call: Call, steps: int | None, terms: Terms, since: float
) -> Recording:
    """Records a launch in a private copy of the current folder, so that it leaves no file behind.

    `since` is the time at which the first launch of the comparison began.
    """
    __tracebackhide__ = True
    workspace = config.stash[HOOKS].controller.pools.workspace
    sandbox = Sandbox.make(workspace.new_path("sandbox"), protects=True)
    try:
        variables = ((SANDBOX, sandbox.variable(since, Real.time())),)
        folder = str(sandbox.mirror(Path.cwd()))
        call = call._replace(is_compared=True, folder=folder, variables=variables)
        return record(config, call, steps, terms)
    finally:
        refusal = sandbox.refusal()
        sandbox.undo()
        # A refused file decides the result, whatever the program has made of the error that it got.
        if refusal:
            raise NotChecked(refusal, _ABOUT_FILES) from None


def _check_count(name: str, value: object) -> None:
    if not (type(value) is int and value > 0):
        raise ValueError(f"{name} is {value!r}; give a whole number from 1 up")
