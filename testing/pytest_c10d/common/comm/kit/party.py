"""`Party`, through which the ranks of a group make calls together and check them."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .... import Backend, World
from ....marks.gates import unsupported
from ... import peers
from .call import ROOTED, Call, needs_of
from .exchange import Exchange
from .plans import PLANS

_LATE_SECONDS = 0.03
_USUAL_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8")
_SUBGROUPS: WeakKeyDictionary[Any, dict[object, dist.ProcessGroup]] = WeakKeyDictionary()
"""The groups that `subgroups` has made, for each default group."""


class Party:
    """The ranks of the world, or the members of a group in group order, as seen by this rank.

    Make one party for each group in a test. `members` holds global ranks, and `rank` is this rank's
    place among them.
    """

    def __init__(
        self,
        world: World,
        members: Sequence[int] = (),
        group: dist.ProcessGroup | None = None,
        name: str = "",
    ) -> None:
        """Makes a party of `members`, or of the whole world if there are none.

        `name` keeps the party's messages apart from those of an earlier party of the same members.
        """
        self.world = world
        self.group = group
        self.members = tuple(members or range(world.size))
        self.rank = self.members.index(world.rank)
        self.size = len(self.members)
        self._topics = map(f"{self.members}{name}/{{}}".format, itertools.count())
        self.turns = itertools.count()
        self._previous: Exchange | None = None

    def call(self, operation: str, **details: Any) -> Call:
        """Returns a call in the most ordinary dtype that the backend declares for the operation."""
        return Call(operation, _usual_dtype(self.world.backend, operation)).but(**details)

    def supports(self, call: Call) -> bool:
        """Tells whether the backend declares every capability that the call needs."""
        return self.world.backend.supports(*call.needs)

    def roots(self, operation: str) -> range:
        """Returns the roots to try: every rank of the group, or 0 if the operation has no root."""
        return range(self.size if operation in ROOTED else 1)

    def prepare(self, call: Call) -> Exchange:
        """Returns this rank's side of the call, with its buffers made and nothing started."""
        exchange = Exchange(call, self.world, self.members, self.group)
        PLANS[call.operation](exchange)
        return exchange

    def check(self, call: Call, late: int | None = None) -> Exchange:
        """Makes the call and checks its result.

        `late` is a rank of the group that makes the call after the others. This also checks that
        nothing has written to the buffers of the call that this method made last.
        """
        __tracebackhide__ = True
        if late is None and self._previous is None and call.operation == "batch_isend_irecv":
            # With a late rank, a batch that completes early fails here, and not by chance later.
            late = self.size - 1
        exchange = self.prepare(call)
        if late is not None:
            self.let_be_late(late)
        exchange.finish()
        exchange.check()
        if self._previous:
            self._previous.check_left_alone()
        self._previous = exchange
        return exchange

    def share(self, text: str = "") -> dict[int, str]:
        """Waits for every member, and returns each member's text by its global rank.

        The texts do not pass through the backend under test.
        """
        return peers.share(self.world, next(self._topics), text, self.members) or {}

    def check_sequence_numbers(self, after: str) -> None:
        """Checks that all members have the same sequence number for the group."""
        __tracebackhide__ = True
        group: Any = self.group or dist.group.WORLD
        told = self.share(str(group._get_sequence_number_for_group()))
        if len(set(told.values())) > 1:
            raise AssertionError(f"after {after}, the sequence numbers by rank differ: {told}")

    def let_be_late(self, rank: int, seconds: float = _LATE_SECONDS) -> None:
        """Waits for every member, and then holds back the given rank of the group."""
        self.share()
        if self.rank == rank:
            time.sleep(seconds)

    def refusal(self, action: Callable[[], object], *, in_step: bool = True) -> Exception | None:
        """Runs the action, and returns its error if it has raised on every member.

        Returns None if the action has raised on no member. If it has raised on only some members,
        they raise the error again. Unless `in_step`, a member on which the action has not raised
        goes on at once, without hearing from the others.
        """
        __tracebackhide__ = True
        topic = next(self._topics)
        try:
            action()
        except Exception as error:
            # A peer's first call on a GPU loads kernels before it gets as far as refusing.
            patience = peers.PATIENCE * (1 if self.world.device.type == "cpu" else 10)
            told = peers.share(self.world, topic, "raised", self.members, seconds=patience)
            if told is None or not all(told.values()):
                # Other members hang or have gone on, so this is not a clean refusal.
                raise
            return error
        if in_step:
            told = peers.share(self.world, topic, "", self.members) or {}
            if any(told.values()):
                # The rank that raised fails the test, and its error is the one to read.
                peers.wait_to_be_stopped(self.world)
        return None

    def must_refuse(self, what: object, action: Callable[[], object]) -> Exception:
        """Checks that the action raises on every member, and returns this rank's error."""
        __tracebackhide__ = True
        error = self.refusal(action)
        assert error is not None, f"{what} must raise, and did so on no rank"
        return error

    def right_or_refused(self, call: Call) -> Exception | None:
        """Makes the call, and returns the error if every member refuses it.

        Otherwise it checks the result, and returns None.
        """
        __tracebackhide__ = True
        return self.each_right_or_refused([call])[0]

    def each_right_or_refused(self, calls: Iterable[Call]) -> list[Exception | None]:
        """Returns what `right_or_refused` would return for each of the calls.

        It makes all the calls before it checks any, so that a failure leaves no peer waiting.
        """
        __tracebackhide__ = True
        exchanges = [self.prepare(call) for call in calls]
        errors = [self.refusal(exchange.finish) for exchange in exchanges]
        for exchange, error in zip(exchanges, errors, strict=True):
            if error is None:
                exchange.check()
            else:
                exchange.check_guards()
        return errors

    def transfer_or_refuse(self, call: Call) -> None:
        """Makes and checks a "send" or "recv" whose layout either end may refuse by itself."""
        __tracebackhide__ = True
        exchange = self.prepare(call)
        try:
            exchange.finish()
        except Exception:
            # The other end still waits, so this end tries again with a plain tensor.
            exchange.check_guards()
            exchange = self.prepare(call.but(inputs="aligned", outputs="aligned"))
            exchange.finish()
        exchange.check()

    def working(self, calls: Iterable[Call]) -> list[Call]:
        """Makes and checks the calls, and returns those that the backend supports and accepts.

        This is for a test that only borrows the calls, and so must not fail for their absence.
        """
        __tracebackhide__ = True
        return [call for call in calls if self.supports(call) and not self.right_or_refused(call)]

    def dtypes(self, operation: str, names: Iterable[str]) -> list[str]:
        """Returns the ordinary dtype, which must work, and then each of `names` that works."""
        __tracebackhide__ = True
        usual = self.call(operation)
        self.check(usual)
        others = self.working(usual.but(dtype=name) for name in names if name != usual.dtype)
        return [usual.dtype, *(call.dtype for call in others)]

    def confirm_unsupported(self, names: Sequence[str], action: Callable[[], object]) -> NoReturn:
        """Ends the test as unsupported, once every member has seen the action raise."""
        __tracebackhide__ = True
        what = "+".join(names)
        self.must_refuse(f"{what}, which {self.world.backend} declares unsupported,", action)
        self.end_unsupported(what)

    def end_unsupported(self, what: str) -> NoReturn:
        """Ends the test as unsupported, with the reason that the backend has no `what`."""
        __tracebackhide__ = True
        raise unsupported(f"{self.world.backend} has no {what}")

    def check_or_confirm_unsupported(self, call: Call) -> None:
        """Makes and checks the call, unless the backend declares it unsupported.

        Such a call must raise on every member, and the test then ends as unsupported.
        """
        __tracebackhide__ = True
        if not self.supports(call):
            names = [name for name in call.needs if name not in needs_of(call.operation)]
            self.confirm_unsupported([call.operation, *names], self.prepare(call).finish)
        self.check(call)


def subgroups(world: World, *memberships: tuple[int, ...]) -> list[Party]:
    """Makes a group for each membership, and returns a party for each group that has this rank.

    Tests that share a default group share these subgroups too.
    """
    made = _SUBGROUPS.setdefault(dist.group.WORLD, {})
    # A membership that is given twice in one call stands for two separate groups.
    keys = [(members, memberships[:at].count(members)) for at, members in enumerate(memberships)]
    for key in keys:
        if key not in made:
            made[key] = world.new_group(key[0])
    return [Party(world, key[0], made[key]) for key in keys if world.rank in key[0]]


@functools.cache
def _usual_dtype(backend: Backend, operation: str) -> str:
    usable = (name for name in _USUAL_DTYPES if backend.supports(*Call(operation, name).needs))
    return next(usable, "float32")
