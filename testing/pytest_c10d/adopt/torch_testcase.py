"""`--c10d-adopt`: runs subclasses of torch's own `MultiProcessTestCase` on this runner.

pytest still runs `setUp`, the test's stand-in and `tearDown` in the controller, as it does on
torch's harness. Only starting and joining the processes are replaced.
"""

import inspect
import os
import sys
import unittest
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import pytest

from .._compat import torch_harness
from ..backends.backend import Backend
from ..controller.hooks import CONTROLLER
from ..marks import marker
from ..marks.body import Catalogue
from ..marks.identity import key_of
from ..marks.options import SETTINGS
from ..protocol.orders import TestKey
from ..rank import world

# The class makes its own groups.
_NO_BACKEND = Backend("adopted", backend="gloo")
_harness = torch_harness.module


class Adoption:
    """The controller's side."""

    def __init__(self) -> None:
        self._refusals: dict[type, str | None] = {}
        self._env: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # A rank repeats what importing the tests does, so only later changes are sent to it.
        self._env = dict(os.environ)
        for item in filter(_is_torchs, items):
            item.stash[marker.DRIVEN_BY_A_PLUGIN] = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if not _is_torchs(item):
            return
        assert isinstance(item, pytest.Function) and item.cls is not None
        if item.cls not in self._refusals:
            self._refusals[item.cls] = _refusal(item.cls)
        if why := self._refusals[item.cls]:
            item.config.stash[CONTROLLER].note(f"{item.cls.__name__} ran on torch's harness: {why}")
            return
        self._adopt(item, item.instance)

    def _adopt(self, item: pytest.Function, test: Any) -> None:
        started: list[tuple[int, dict[str, str], AdoptedTest]] = []

        def start_processes(make_process: object) -> None:
            changed = {k: v for k, v in os.environ.items() if self._env.get(k) != v}
            changed.pop("PYTEST_CURRENT_TEST", None)
            unset = set(self._env) - set(os.environ)
            body = AdoptedTest(key_of(item), test.file_name, getattr(test, "fake_pg", False), unset)
            started.append((int(test.world_size), changed, body))

        def join_processes(function: object) -> None:
            __tracebackhide__ = True
            if not started:
                pytest.skip("setUp started no processes, so the test did not run")
            size, env, body = started.pop()
            if function in test.skip_return_code_checks:
                body = replace(body, exit="any")
            elif function in test.special_return_code_checks:
                body = replace(body, exit=int(test.special_return_code_checks[function]))
            timeout = item.config.stash[SETTINGS].timeout or _harness().get_timeout(test.id())
            case = marker.Case(_NO_BACKEND, size, timeout, False, "process", env)
            item.config.stash[CONTROLLER].run_as_the_call(item, case, body)

        torch_harness.replace_processes(test, start_processes, join_processes)


@dataclass(frozen=True)
class AdoptedTest:
    """Its body in a rank: only `_run`, with no fixtures and no `setUp`, as in torch's processes."""

    is_program: ClassVar[bool] = False
    test: TestKey
    file_name: str
    fake_pg: bool
    unset: set[str]
    """The variables that `setUp` removed."""
    exit: int | Literal["any"] | None = None
    """How its processes are meant to die, if they are."""

    def load(self, catalogue: Catalogue) -> tuple[pytest.Item, marker.Case]:
        collected = catalogue.find(self.test)
        assert isinstance(collected, pytest.Function)
        nothing = torch_harness.nothing
        vars(collected).update(setup=nothing, teardown=nothing)
        vars(collected)["runtest"] = lambda: _run(collected, self)
        return collected, marker.Case(_NO_BACKEND, 1, init=False)


def _is_torchs(item: pytest.Item) -> bool:
    cls = getattr(item, "cls", None)
    return bool(_harness() and cls and issubclass(cls, _harness().MultiProcessTestCase))


def _refusal(cls: type) -> str | None:
    base = _harness().MultiProcessTestCase
    for name in torch_harness.REPLACED:
        if getattr(cls, name) is not getattr(base, name):
            return f"it overrides {name}"
    for ancestor in cls.__mro__:
        members = [] if ancestor.__module__.startswith("torch.") else vars(ancestor).values()
        names = {name for member in members for name in _names_used(member)}
        if {"processes", "pid_to_pipe"} & names:
            return "it uses self.processes"
        if not hasattr(os, "fork") and any(name.endswith("_return_code_checks") for name in names):
            return "it expects its processes to die, which needs fork"
    return None


def _names_used(member: object) -> tuple[str, ...]:
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    return function.__code__.co_names if inspect.isfunction(function) else ()


def _run(item: pytest.Function, body: AdoptedTest) -> None:
    __tracebackhide__ = True
    for name in body.unset:
        os.environ.pop(name, None)
    if body.exit is not None:
        _run_to_its_exit(item, body)
        return
    try:
        _call_run(item, body)
    except SystemExit as leaving:
        error = _meaning_of(leaving)
    else:
        return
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
        return pytest.skip.Exception(str(cause))
    for skip in harness.TEST_SKIPS.values():
        if leaving.code == skip.exit_code:
            return pytest.skip.Exception(skip.message)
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
    for skip in harness.TEST_SKIPS.values():
        if status == skip.exit_code and body.exit != "any":
            pytest.skip(skip.message)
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
