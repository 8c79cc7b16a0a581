"""Replaces the phases of a marked test in the controller, so that they run on ranks."""

import dataclasses

import pytest

from ...errors import Misuse
from ...marks import fingerprints, marker, shared
from ...marks.body import MarkedTest, selection_of
from ...marks.identity import key_of
from ...marks.options import SETTINGS
from ...protocol.orders import TestKey
from ...verdict.decision import refusal
from ..admission import plugin_objects
from ..processes.pools import Pools
from ..telling import reporting
from .ranked_test import RankedTest


class MarkedItem:
    """The stand-in for the setup, call and teardown of an item that has the `ranks` marker."""

    def __init__(self, item: pytest.Function, pools: Pools) -> None:
        self._item = item
        self._pools = pools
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
            body = self._body(shared.pack(produced))
        except Misuse as error:
            return reporting.end_phase(item, refusal(str(error)))
        self._ranked = RankedTest(item, self._pools, self._case_of(item), body)
        reporting.end_phase(item, self._ranked.set_up())

    def _call(self) -> None:
        __tracebackhide__ = True
        assert self._ranked is not None
        reporting.end_phase(self._item, self._ranked.call())

    def _body(self, shared_values: dict[str, bytes]) -> MarkedTest:
        item = self._item
        wanted = fingerprints.wanted_for(item)
        only = selection_of(item)._replace(case=wanted and (item.name, wanted.fingerprint))
        return MarkedTest(wanted, shared_values, test=key_of(item), only=only)

    @property
    def _next_test(self) -> TestKey | None:
        """Returns the key of the test that comes next, if there is one.

        While the test is shaken, what comes next is the test itself.
        """
        following = self._item if self.next_item is self._item.parent else self.next_item  # type: ignore[comparison-overlap]
        return key_of(following) if following else None

    def _tear_down(self) -> None:
        __tracebackhide__ = True
        ranked = self._ranked
        self._ranked = None
        if ranked and (verdict := ranked.tear_down(self._next_test)):
            reporting.end_phase(self._item, verdict)

    def _case_of(self, item: pytest.Function) -> marker.Case:
        """Returns the item's case, with the shorter of its own timeout and pytest-timeout's."""
        case = marker.case_of(item)
        limits = (case.timeout or item.config.stash[SETTINGS].timeout, self.outer_timeout)
        return dataclasses.replace(case, timeout=min(filter(None, limits), default=None))
