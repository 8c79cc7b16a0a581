import contextlib
import dataclasses
from typing import Literal

import pytest

from ..errors import Misuse
from ..marks import fingerprints, marker, shared
from ..marks.body import MarkedTest
from ..marks.identity import key_of
from ..marks.options import SETTINGS
from ..protocol.orders import TestKey
from ..unpatched import unpatched
from ..verdict.decision import refusal
from . import plugin_objects, reporting, shortcuts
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
        is_only_a_call = shortcuts.is_only_a_call(item, self.next_item, body)
        reporting.end_phase(item, self._ranked.set_up(is_only_a_call=is_only_a_call))
        self._begin_early("call")
        self._prepare_the_next_test(self._ranked)

    def _call(self) -> None:
        __tracebackhide__ = True
        assert self._ranked is not None
        reporting.end_phase(self._item, self._ranked.call())
        self._begin_early("teardown")

    def _begin_early(self, phase: Literal["call", "teardown"]) -> None:
        if self._ranked and shortcuts.may_begin_early(self._item):
            with unpatched():
                self._ranked.supervisor.begin_early(phase, self._next_test)

    @property
    def _next_test(self) -> TestKey | None:
        return key_of(self.next_item) if self.next_item else None

    def _prepare_the_next_test(self, ranked: RankedTest) -> None:
        following = self.next_item
        if (
            ranked.is_alone
            and isinstance(following, pytest.Function)
            and marker.is_ranked(following)
        ):
            with contextlib.suppress(Misuse):
                if shortcuts.may_meet_early(following, case := self._case_of(following)):
                    ranked.prepare(following, case, MarkedTest(key_of(following), None, {}))

    def _tear_down(self) -> None:
        __tracebackhide__ = True
        ranked, self._ranked = self._ranked, None
        if ranked and (verdict := ranked.tear_down(self._next_test)):
            reporting.end_phase(self._item, verdict)

    def _case_of(self, item: pytest.Function) -> marker.Case:
        case = marker.case_of(item)
        limits = (case.timeout or item.config.stash[SETTINGS].timeout, self.outer_timeout)
        return dataclasses.replace(case, timeout=min(filter(None, limits), default=None))
