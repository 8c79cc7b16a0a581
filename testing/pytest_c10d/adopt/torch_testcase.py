"""Adopts subclasses of torch's own `MultiProcessTestCase`.

pytest still runs `setUp`, the test's stand-in and `tearDown` in the controller, as it does on
torch's harness. Only starting and joining the processes are replaced.
"""

import functools
import inspect
import unittest
from dataclasses import dataclass
from typing import Any

import pytest

from .._compat import pytest_api, torch_harness
from ..controller.hooks import HOOKS
from ..marks import marker
from ..marks.body import Body, CollectedTests, selection_of
from ..marks.identity import key_of
from ..protocol.orders import BareSession
from ..rank.group import world
from . import classes
from .common import NO_BACKEND, WHY_NOT_ADOPTED

_harness = torch_harness.module


def fits(cls: type) -> bool:
    """Tells whether the class is a `MultiProcessTestCase`."""
    return issubclass(cls, _harness().MultiProcessTestCase)


def refusal(cls: type) -> str | None:
    """Returns the reason why the class cannot be adopted, or None if it can."""
    base = _harness().MultiProcessTestCase
    return classes.refusal(cls, base, torch_harness.REPLACED, ("processes", "pid_to_pipe"))


def adopt(item: pytest.Function, session: BareSession) -> None:
    """Replaces the methods that start and join the test's processes, so that it runs on ranks."""
    test: Any = item.instance
    started: list[tuple[object, int, AdoptedTest]] = []

    def start_processes(make_process: object) -> None:
        body = AdoptedTest(
            test.file_name,
            getattr(test, "fake_pg", False),
            test=key_of(item),
            variables=item.config.stash[HOOKS].changed_variables(),
            session=session,
            only=selection_of(item),
        )
        started.append((make_process, int(test.world_size), body))

    def join_processes(function: object) -> None:
        __tracebackhide__ = True
        if not started:
            raise pytest_api.make_skip(classes.NOT_STARTED, at_item=True)
        make_process, size, body = started.pop()
        if function in (*test.skip_return_code_checks, *test.special_return_code_checks):
            item.stash[WHY_NOT_ADOPTED] = "it expects its processes to die"
            torch_harness.run_on_own_processes(test, make_process, function)
        else:
            classes.run_as_the_call(
                item, marker.Case(NO_BACKEND, size, None, False, "process"), body
            )

    torch_harness.replace_processes(test, start_processes, join_processes)


@dataclass(frozen=True)
class AdoptedTest(Body):
    """The body of such a test in a rank: torch's `_run` alone, as in torch's own processes.

    No fixtures and no `setUp` run in the rank.
    """

    is_a_program = True
    file_name: str
    fake_pg: bool

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        run = functools.partial(_run, body=self)
        item = classes.without_fixtures(collected, self.test, run)
        return item, marker.Case(NO_BACKEND, 1, init=False)


def _run(item: pytest.Function, body: AdoptedTest) -> None:
    """Runs the test in this rank, and raises the exception that its exit stands for, if any."""
    __tracebackhide__ = True
    current = world.current()
    assert current is not None and item.cls is not None
    try:
        return torch_harness.run(item.cls, current.rank, item.name, body.file_name, body.fake_pg)
    except SystemExit as leaving:
        error = _meaning_of(leaving)
    if error:
        raise error


def _meaning_of(leaving: SystemExit) -> BaseException | None:
    """Returns the skip or the error that a process's exit stands for, or None for a pass.

    torch's processes report everything by their exit code, but the original exception is still the
    context of the `SystemExit`.
    """
    harness = _harness()
    cause = leaving.__context__
    if isinstance(cause, unittest.SkipTest):
        return pytest_api.make_skip(str(cause), at_item=True)
    if skip := classes.skip_for(leaving.code):
        return skip
    if leaving.code == harness.MultiProcessTestCase.TEST_ERROR_EXIT_CODE and cause:
        return cause
    # An overridden `_run` may end with a clean exit. But an exit from within the test means that
    # the test has not run to its end.
    frames = inspect.getinnerframes(leaving.__traceback__, 0) if leaving.__traceback__ else []
    return leaving if leaving.code or any(f.function == "run_test" for f in frames) else None
