"""Tests of a store's queues."""

from datetime import timedelta
from functools import partial
from typing import Any

import pytest
import torch.distributed as dist

from ..blocking import BackgroundCall
from .base import LONG, SHORT, StoreTests, check_usable, three_users
from .team import Team, User
from .values import ODD_VALUES


class QueueTests(StoreTests):
    """Tests of `queue_push`, `queue_pop` and `queue_len`."""

    def test_queue_order(self, store: Any) -> None:
        """Each queue is first in, first out, and `queue_len` and `check` follow its contents."""
        self._need("queues")
        values = [*ODD_VALUES, b"again", b"again"]
        assert store.queue_len("queue") == 0
        for length, value in enumerate(values, 1):
            store.queue_push("queue", value)
            store.queue_push("queue2", "other")
            assert store.queue_len("queue") == length
        assert store.check(["queue"])
        BackgroundCall("wait for a queue that has items", partial(store.wait, ["queue"])).result()
        assert [store.queue_pop("queue") for _ in values] == values
        assert (store.queue_len("queue"), store.queue_len("queue2")) == (0, len(values))
        assert not store.check(["queue"])

    def test_queue_that_is_empty(self, store: Any) -> None:
        """A pop from an empty queue times out, or with `block=False` raises `QueueEmptyError`."""
        self._need("queues")
        pop = partial(store.queue_pop, "queue", block=False)
        assert isinstance(
            BackgroundCall("queue_pop(block=False)", pop).error(), dist.QueueEmptyError
        )
        store.set_timeout(timedelta(seconds=SHORT))
        BackgroundCall("queue_pop", partial(store.queue_pop, "queue")).times_out(SHORT)
        store.set_timeout(LONG)
        store.queue_push("queue", "kept")
        assert pop() == b"kept"
        check_usable(store)

    @three_users
    def test_queue_push_wakes_a_pop(self, team: Team) -> None:
        """Two pushes wake two users who are blocked in `queue_pop`, and each user gets one item."""
        self._need("queues")

        def script(user: User) -> None:
            store = user.store
            if user.index == 0:
                user.meet("blocked")
                store.queue_push("ask", "a")
                store.queue_push("ask", "b")
                answers = [BackgroundCall("queue_pop", partial(store.queue_pop, "answer")).result()]
                answers.append(
                    BackgroundCall("queue_pop", partial(store.queue_pop, "answer")).result()
                )
                assert sorted(answers) == [b"A", b"B"]
                return
            call = BackgroundCall("queue_pop", partial(store.queue_pop, "ask"))
            call.check_blocked("the queue is empty")
            user.meet("blocked")
            store.queue_push("answer", call.result().upper())

        team.run(script)

    @three_users
    def test_queue_pop_is_atomic(self, team: Team) -> None:
        """When users race to pop from a queue, every item goes to exactly one user."""
        self._need("queues")

        def script(user: User) -> None:
            pushed = []
            popped = []
            for turn in user.race():
                pushed.append(f"{user.index}:{turn}")
                user.store.queue_push("queue", pushed[-1])
                # The queue cannot be empty, since every user pushes before it pops.
                popped.append(user.store.queue_pop("queue", block=False).decode())
            went_in = {item for theirs in user.share("pushed", pushed) for item in theirs}
            came_out = {item for theirs in user.share("popped", popped) for item in theirs}
            if wrong := sorted(went_in ^ came_out):
                pytest.fail(f"{len(wrong)} items were lost or made up, such as {wrong[0]}")

        team.run(script)
