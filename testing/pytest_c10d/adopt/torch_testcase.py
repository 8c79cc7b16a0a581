"""Adopts subclasses of torch's own `MultiProcessTestCase`.

pytest still runs `setUp`, the test's stand-in and `tearDown` in the controller, as it does on
torch's harness. Only starting and joining the processes are replaced.
"""

import functools
import inspect
import os
import sys
import unittest
from dataclasses import dataclass, replace
from typing import Any, Literal

import pytest

from .._compat import pytest_api, torch_harness
from ..controller.hooks import HOOKS
from ..marks import marker
from ..marks.body import Body, CollectedTests, selection_of
from ..marks.identity import key_of
from ..protocol.orders import BareSession, Environment, Selection, TestKey
from ..rank.group import world
from . import classes
from .common import NO_BACKEND

_harness = torch_harness.module


def fits(cls: type) -> bool:
    return issubclass(cls, _harness().MultiProcessTestCase)


def refusal(cls: type) -> str | None:
    base, gone = _harness().MultiProcessTestCase, ("processes", "pid_to_pipe")
    expects_deaths = any(name.endswith("_return_code_checks") for name in classes.names_used(cls))
    if expects_deaths and not hasattr(os, "fork"):
        return "it expects its processes to die, which needs fork"
    return classes.refusal(cls, base, torch_harness.REPLACED, gone)


def adopt(item: pytest.Function, session: BareSession) -> None:
    test: Any = item.instance
    started: list[tuple[int, AdoptedTest]] = []

    def start_processes(make_process: object) -> None:
        variables = item.config.stash[HOOKS].changed_variables()
        fake_pg = getattr(test, "fake_pg", False)
        body = AdoptedTest(
            key_of(item), test.file_name, fake_pg, variables, session, selection_of(item)
        )
        started.append((int(test.world_size), body))

    def join_processes(function: object) -> None:
        __tracebackhide__ = True
        if not started:
            raise pytest_api.make_skip(classes.NOT_STARTED, at_item=True)
        size, body = started.pop()
        if function in test.skip_return_code_checks:
            body = replace(body, exit="any")
        elif function in test.special_return_code_checks:
            body = replace(body, exit=int(test.special_return_code_checks[function]))
        classes.run_as_the_call(item, marker.Case(NO_BACKEND, size, None, False, "process"), body)

    torch_harness.replace_processes(test, start_processes, join_processes)


@dataclass(frozen=True)
class AdoptedTest(Body):
    """Its body in a rank: only `_run`, with no fixtures and no `setUp`, as in torch's processes."""

    is_a_program = True
    test: TestKey
    file_name: str
    fake_pg: bool
    variables: Environment = ()
    session: BareSession | None = None
    only: Selection | None = None
    exit: int | Literal["any"] | None = None
    """How its processes are meant to die, if they are."""

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        run = functools.partial(_run, body=self)
        item = classes.without_fixtures(collected, self.test, run)
        return item, marker.Case(NO_BACKEND, 1, init=False)


def _run(item: pytest.Function, body: AdoptedTest) -> None:
    __tracebackhide__ = True
    if body.exit is not None:
        return _run_to_its_exit(item, body)
    try:
        return _call_run(item, body)
    except SystemExit as leaving:
        error = _meaning_of(leaving)
    if error:
        raise error


def _call_run(item: pytest.Function, body: AdoptedTest) -> None:
    __tracebackhide__ = True
    current = world.current()
    assert current is not None and item.cls is not None
    torch_harness.run(item.cls, current.rank, item.name, body.file_name, body.fake_pg)


def _meaning_of(leaving: SystemExit) -> BaseException | None:
    """torch's processes tell everything by their exit code. The exception is still at hand."""
    harness, cause = _harness(), leaving.__context__
    if isinstance(cause, unittest.SkipTest):
        return pytest_api.make_skip(str(cause), at_item=True)
    if skip := classes.skip_for(leaving.code):
        return skip
    if leaving.code == harness.MultiProcessTestCase.TEST_ERROR_EXIT_CODE and cause:
        return cause
    # An overridden `_run` may end with an exit. A test that exits has not run to its end.
    frames = inspect.getinnerframes(leaving.__traceback__, 0) if leaving.__traceback__ else []
    return leaving if leaving.code or any(f.function == "run_test" for f in frames) else None


def _run_to_its_exit(item: pytest.Function, body: AdoptedTest) -> None:
    """For a test whose processes are meant to die: a child of the rank does the dying."""
    __tracebackhide__ = True
    child = os.fork()
    if child == 0:
        _exit_as_torch_would(item, body)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    harness, current = _harness(), world.current()
    if status == harness.MultiProcessTestCase.TEST_ERROR_EXIT_CODE:
        pytest.fail("the test raised; its traceback is in the captured output", pytrace=False)
    if body.exit != "any" and (skip := classes.skip_for(status)):
        raise skip
    # As on torch's harness, the expected code is rank 0's.
    if body.exit not in ("any", status) and current and current.rank == 0:
        pytest.fail(f"expected exit code {body.exit}, got {status}", pytrace=False)


def _exit_as_torch_would(item: pytest.Function, body: AdoptedTest) -> None:
    status = 0
    try:
        _call_run(item, body)
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = _harness().MultiProcessTestCase.TEST_ERROR_EXIT_CODE
    finally:
        os._exit(status)
