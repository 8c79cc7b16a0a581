import contextlib
import dataclasses
from typing import Literal

import pytest

from .._compat import python_api
from ..errors import Misuse
from ..marks import fingerprints, marker, shared
from ..marks.body import MarkedTest
from ..marks.identity import key_of
from ..marks.options import SETTINGS
from ..unpatched import unpatched
from ..verdict.decision import refusal
from . import plugin_objects, reporting
from .pools import Pools
from .ranked_test import RankedTest


class MarkedItem:
    """Stands in for the setup, call and teardown of an item that has the `ranks` marker."""

    def __init__(self, item: pytest.Function, pools: Pools) -> None:
        self._item, self._pools = item, pools
        self._ranked: RankedTest | None = None
        self.outer_timeout: float | None = None
        """pytest-timeout's limit for this test."""
        self.next_item: pytest.Item | None = None
        item.stash[reporting.HAS_USED_RANKS] = True
        # Replacing the whole protocol would skip the teardown of the modules around the item.
        vars(item).update(setup=self._set_up, runtest=self._call, teardown=self._tear_down)

    def _set_up(self) -> None:
        __tracebackhide__ = True
        item = self._item
        if produced := shared.produce(item):
            # The ranks must be done with a shared fixture before that is torn down.
            item.addfinalizer(self._tear_down)
        try:
            plugin_objects.check_none_is_needed(item.config)
            body = MarkedTest(key_of(item), fingerprints.wanted_for(item), shared.pack(produced))
        except Misuse as error:
            return reporting.end_phase(item, refusal(str(error)))
        self._ranked = RankedTest(item, self._pools, self._case_of(item), body)
        reporting.end_phase(item, self._ranked.set_up())
        self._begin_early("call")

    def _call(self) -> None:
        __tracebackhide__ = True
        assert self._ranked is not None
        reporting.end_phase(self._item, self._ranked.call())
        self._begin_early("teardown")

    def _begin_early(self, phase: Literal["call", "teardown"]) -> None:
        """Unless the user's code would run in this process before that phase."""
        item, following = self._item, self.next_item
        hooks = ("runtest_setup", "runtest_call", "runtest_teardown", "runtest_makereport")
        is_due = not any(item.config.getoption(name, False) for name in ("setuponly", "usepdb"))
        if self._ranked and is_due and not _has_users_hook(item, *hooks):
            with unpatched():
                self._ranked.supervisor.begin_early(phase, key_of(following) if following else None)

    def _tear_down(self) -> None:
        __tracebackhide__ = True
        ranked, self._ranked, following = self._ranked, None, self.next_item
        if ranked is None:
            return
        if (
            ranked.is_alone
            and isinstance(following, pytest.Function)
            and marker.is_ranked(following)
        ):
            with contextlib.suppress(Misuse):
                if _may_meet_early(following, case := self._case_of(following)):
                    ranked.prepare(following, case, MarkedTest(key_of(following), None, {}))
        if verdict := ranked.tear_down(key_of(following) if following else None):
            reporting.end_phase(self._item, verdict)

    def _case_of(self, item: pytest.Function) -> marker.Case:
        case = marker.case_of(item)
        limits = (case.timeout or item.config.stash[SETTINGS].timeout, self.outer_timeout)
        return dataclasses.replace(case, timeout=min(filter(None, limits), default=None))


def _may_meet_early(item: pytest.Function, case: marker.Case) -> bool:
    """Only if none of the user's code could run before or while the group is made."""
    backend = case.backend
    is_plain = backend.torch_backends == ("gloo",) and backend.device == "cpu" and case.init
    has_own = (backend.setup, backend.init, backend.options, case.env, case.torchrun_env)
    return is_plain and not any(has_own) and not _has_users_hook(item, "runtest_protocol")


def _has_users_hook(item: pytest.Item, *names: str) -> bool:
    relay = item.ihook
    functions = (
        one.function for name in names for one in getattr(relay, f"pytest_{name}").get_hookimpls()
    )
    return not all(
        one.__code__.co_filename.startswith(python_api.NOT_THE_USERS) for one in functions
    )
