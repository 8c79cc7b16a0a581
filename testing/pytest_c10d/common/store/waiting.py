"""Tests of a store's blocking calls."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import pytest
import torch.distributed as dist

from ..blocking import BackgroundCall
from .base import LONG, SHORT, StoreTests, check_usable, three_users
from .team import Team, User

_WRITES: dict[str, Callable[[Any], object]] = {
    "set": lambda store: store.set("key", "1"),
    "add": lambda store: store.add("key", 1),
    "compare_set": lambda store: store.compare_set("key", "", "1"),
    "append": lambda store: store.append("key", "1"),
    "multi_set": lambda store: store.multi_set(["other", "key"], ["0", "1"]),
}


class WaitingTests(StoreTests):
    """Tests of what wakes a blocked call, and of when it gives up."""

    @pytest.mark.parametrize("write", _WRITES)
    @three_users
    def test_write_wakes_every_waiter(self, team: Team, write: str) -> None:
        """Any write that creates a key wakes both a `wait` and a `get` that are blocked on it."""
        self._need(write)

        def script(user: User) -> None:
            if user.index == 0:
                user.meet("blocked")
                _WRITES[write](user.store)
                user.meet("written")
                return
            if user.index == 1:
                call = BackgroundCall("wait", partial(user.store.wait, ["key"]))
            else:
                call = BackgroundCall("get", partial(user.store.get, "key"))
            call.check_blocked("the key is missing")
            user.meet("blocked")
            user.meet("written")
            assert call.result() == (None if user.index == 1 else b"1")

        team.run(script)

    @three_users
    def test_wait_needs_every_key(self, team: Team) -> None:
        """`wait` and `multi_get` stay blocked until every one of their keys exists."""
        keys = ["first", "early", "last", "third"]

        def script(user: User) -> None:
            if user.index == 0:
                user.store.set("early", "")
            user.meet("begin")
            call = None
            if user.index == 1:
                call = BackgroundCall("wait", partial(user.store.wait, keys, LONG))
            elif user.index == 2 and self._has("multi_get"):
                call = BackgroundCall("multi_get", partial(user.store.multi_get, keys))
            for written in (["third", "first", "first", "last2"], ["last"]):
                if call:
                    call.check_blocked("a key is missing")
                user.meet(f"before {written}")
                if user.index == 0:
                    for key in written:
                        user.store.set(key, key)
                user.meet(f"after {written}")
            if call:
                values = [b"first", b"", b"last", b"third"]
                assert call.result() == (None if user.index == 1 else values)

        team.run(script)

    @three_users
    def test_set_timeout(self, team: Team) -> None:
        """The store's timeout ends `get`, `wait` and `multi_get`, and the store still works."""

        def script(user: User) -> None:
            store = user.store
            if user.index == 0 and self._has("delete_key"):
                store.set("missing", "deleted")
                store.delete_key("missing")
            user.meet("begin")
            store.set_timeout(timedelta(seconds=SHORT))
            assert store.timeout == timedelta(seconds=SHORT)
            if user.index == 1:
                BackgroundCall("wait", partial(store.wait, ["missing"])).times_out(SHORT)
            elif user.index == 2 and self._has("multi_get"):
                BackgroundCall("multi_get", partial(store.multi_get, ["missing"])).times_out(SHORT)
            else:
                BackgroundCall("get", partial(store.get, "missing")).times_out(SHORT)
            user.meet("given up")
            store.set_timeout(LONG)
            assert not store.check(["missing"])
            check_usable(store, f"user{user.index}")

        team.run(script)

    @three_users
    def test_wait_with_a_timeout(self, team: Team) -> None:
        """A `wait` gives up at its own timeout, and a key that comes too late disturbs no call."""

        def script(user: User) -> None:
            store = user.store
            store.set("present", "1")
            keys = [["late"], ["present", "late"], ["late", "present"]][user.index]
            wait = partial(store.wait, keys, timedelta(seconds=SHORT))
            BackgroundCall(f"wait({keys})", wait).times_out(SHORT)
            user.meet("given up")
            assert store.timeout == LONG
            if user.index == 0:
                store.set("late", "1")
            user.meet("written")
            check_usable(store, f"user{user.index}")
            BackgroundCall("wait for present keys", partial(store.wait, keys, LONG)).result()

        team.run(script)

    @three_users
    def test_barrier(self, team: Team) -> None:
        """A barrier holds every user until the last has come. Each key is a separate barrier."""
        self._need_barrier()

        def script(user: User) -> None:
            for late in (0, 2):
                barrier = partial(user.store.barrier, f"barrier{late}", 3)
                if user.index != late:
                    call = BackgroundCall("barrier", barrier)
                    call.check_blocked("one user has not come")
                user.meet(f"blocked without {late}")
                if user.index == late:
                    call = BackgroundCall("barrier", barrier)
                call.result()

        team.run(script)

    def test_barrier_with_a_timeout(self, store: Any) -> None:
        """A barrier gives up at the timeout that it is given."""
        self._need_barrier()
        BackgroundCall(
            "barrier", partial(store.barrier, "key", 2, timedelta(seconds=SHORT))
        ).times_out(SHORT)
        check_usable(store)

    def test_barrier_with_the_stores_timeout(self, store: Any) -> None:
        """A barrier that is given no timeout gives up at the store's timeout."""
        self._need_barrier()
        store.set_timeout(timedelta(seconds=SHORT))
        BackgroundCall("barrier", partial(store.barrier, "key", 2)).times_out(SHORT)

    def _need_barrier(self) -> None:
        self._need("barrier")
        if not hasattr(dist.Store, "barrier"):
            pytest.skip("this release of torch has no Store.barrier")
