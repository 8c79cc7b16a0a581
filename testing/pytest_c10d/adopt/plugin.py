"""The plugin behind `--c10d-adopt`, which adopts or watches each test, and reports what it did."""

from collections.abc import Generator

import pytest

from .._compat import torch_harness
from ..controller.hooks import HOOKS
from ..marks import marker
from ..protocol.orders import BareSession
from ..protocol.remarks import remark, remarks_of
from ..protocol.text import by_reason
from . import bare_session, continuous, torch_testcase
from .common import IS_WATCHED, WHY_NOT_ADOPTED, WHY_UNCHECKED
from .spawn import Spawns
from .watching import Watcher

_OWN = "it runs on this runner already"
_NONE_STARTED = "it made no process group in a process that could be reached"
_WATCHED = "watched"


class Adoption:
    """The controller's plugin that hands each test to the code that can adopt or watch it."""

    _session: BareSession

    def __init__(self) -> None:
        self._refusals: dict[type, str | None] = {}
        """Why each class is not adopted: None if it is, and "" if it is no class of torch's."""
        self._spawns: Spawns | None = None
        self._watcher: Watcher | None = None
        self._kept: continuous.KeptClass | None = None
        self._reasons: dict[str, str] = {}
        self._skipped: set[str] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._takes(item):
            item.stash[marker.DRIVEN_BY_A_PLUGIN] = True

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        self._session = bare_session.of(config, rewrites_asserts=True)
        if items and not config.getoption("collectonly"):
            self._spawns = Spawns(config)
            self._watcher = Watcher(config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        cls = getattr(item, "cls", None)
        if cls and self._takes(item) and continuous.fits(cls) and self._kept is None:
            self._kept = continuous.KeptClass(cls, self._session, item.config.stash[HOOKS])
        return (yield from self._phase(item, is_call=False))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if isinstance(item, pytest.Function) and self._takes(item):
            if self._kept:
                self._kept.adopt(item)
            else:
                torch_testcase.adopt(item, self._session)
        return (yield from self._phase(item, is_call=True))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        __tracebackhide__ = True
        try:
            return (yield from self._phase(item, is_call=False, is_last=True))
        finally:
            if self._spawns and self._watcher:
                self._spawns.end_test()
                self._watcher.end_test()
            if self._kept and getattr(nextitem, "cls", None) is not self._kept.cls:
                kept = self._kept
                self._kept = None
                kept.restore()
                item.config.stash[HOOKS].controller.pools.release(kept.backend)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        remark(report, why_not_adopted=_why_not_adopted(item))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notes whether a test was adopted.

        The report has to say so, because under xdist this process sees nothing but reports.
        """
        why = remarks_of(report).get("why_not_adopted", _NONE_STARTED)
        if report.skipped and why == _NONE_STARTED and not hasattr(report, "wasxfail"):
            self._skipped.add(report.nodeid)
        self._reasons[report.nodeid] = why

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        ran = {test: why for test, why in self._reasons.items() if test not in self._skipped}
        adopted = f"adopted {list(ran.values()).count('')} of {len(ran)} tests"
        skipped = f", and {len(self._skipped)} more were skipped" if self._skipped else ""
        terminalreporter.write_line(f"c10d: {adopted}{skipped}")
        for line in by_reason((test, why) for test, why in ran.items() if why == _OWN):
            terminalreporter.write_line(f"c10d: not adopted: {line}")
        watched = list(ran.values()).count(_WATCHED)
        unchecked = [(test, why) for test, why in ran.items() if why not in ("", _OWN, _WATCHED)]
        if watched or unchecked:
            terminalreporter.write_line(
                f"c10d: watched {watched}, and left {len(unchecked)} unchecked"
            )
        for line in by_reason(unchecked):
            terminalreporter.write_line(f"c10d: unchecked: {line}")

    def _phase(self, item: pytest.Item, *, is_call: bool, is_last: bool = False) -> Generator[None]:
        """Wraps one phase of a test, so that the processes it starts are adopted or watched."""
        __tracebackhide__ = True
        if not (self._spawns and self._watcher):
            return (yield)
        with (
            self._watcher.during(item, is_last=is_last),
            self._spawns.during(item, is_call=is_call),
        ):
            return (yield)

    def _takes(self, item: pytest.Item) -> bool:
        """Tells whether the item's class derives from one of torch's, and can be adopted.

        If such a class cannot be adopted, the reason is stashed on the item.
        """
        cls = getattr(item, "cls", None)
        if not (cls and torch_harness.module()):
            return False
        if cls not in self._refusals:
            kind = next((one for one in (torch_testcase, continuous) if one.fits(cls)), None)
            self._refusals[cls] = kind.refusal(cls) if kind else ""
        if why := self._refusals[cls]:
            item.stash[WHY_NOT_ADOPTED] = f"{cls.__name__} ran on torch's harness: {why}"
        return why is None


def _why_not_adopted(item: pytest.Item) -> str:
    """Returns the reason why the item was not adopted, or "" if it was adopted."""
    why = item.stash.get(WHY_NOT_ADOPTED, None)
    if unreached := item.stash.get(WHY_UNCHECKED, None):
        return unreached
    if why != "" and (
        marker.is_ranked(item) or marker.RUN_RANKS in getattr(item, "fixturenames", ())
    ):
        return _OWN
    if why != "" and IS_WATCHED in item.stash:
        return _WATCHED
    return _NONE_STARTED if why is None else why
