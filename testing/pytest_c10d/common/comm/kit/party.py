"""The ranks that make calls together."""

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
_SUBGROUPS: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()


class Party:
    """The world, or the members of a group in group order. Make one for each group in a test."""

    def __init__(
        self, world: World, members: Sequence[int] = (), group: Any = None, name: str = ""
    ) -> None:
        """`name` keeps its messages apart from those of an earlier party of the same members."""
        self.world, self.group = world, group
        self.members = tuple(members or range(world.size))
        self.rank, self.size = self.members.index(world.rank), len(self.members)
        self._topics = map(f"{self.members}{name}/{{}}".format, itertools.count())
        self.turns = itertools.count()
        self._previous: Exchange | None = None

    def call(self, operation: str, **details: Any) -> Call:
        """A call in the most ordinary dtype that the backend declares for the operation."""
        return Call(operation, _usual_dtype(self.world.backend, operation)).but(**details)

    def supports(self, call: Call) -> bool:
        return self.world.backend.supports(*call.needs)

    def roots(self, operation: str) -> range:
        return range(self.size if operation in ROOTED else 1)

    def prepare(self, call: Call) -> Exchange:
        exchange = Exchange(call, self.world, self.members, self.group)
        PLANS[call.operation](exchange)
        return exchange

    def check(self, call: Call, late: int | None = None) -> Exchange:
        """Make the call and judge it. `late` is a rank of the group that comes after the rest."""
        __tracebackhide__ = True
        if late is None and self._previous is None and call.operation == "batch_isend_irecv":
            # A batch that completes early then fails at once, and not by chance further on.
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
        """Wait for every member, and give each one's text by global rank."""
        return peers.share(self.world, next(self._topics), text, self.members) or {}

    def check_sequence_numbers(self, after: str) -> None:
        __tracebackhide__ = True
        group: Any = self.group or dist.group.WORLD
        told = self.share(str(group._get_sequence_number_for_group()))
        if len(set(told.values())) > 1:
            raise AssertionError(f"after {after}, the sequence numbers by rank differ: {told}")

    def let_be_late(self, rank: int, seconds: float = _LATE_SECONDS) -> None:
        self.share()
        if self.rank == rank:
            time.sleep(seconds)

    def refusal(self, action: Callable[[], object], *, in_step: bool = True) -> Exception | None:
        """The error if the action raises on every member, and None if it does on none.

        Unless `in_step`, a member on which it has not raised goes on at once.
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
                # The others hang or went on, so this is no clean refusal.
                raise
            return error
        if in_step and any((peers.share(self.world, topic, "", self.members) or {}).values()):
            # The rank that raised fails the test, and its error is the one to read.
            peers.wait_to_be_stopped(self.world)
        return None

    def must_refuse(self, what: object, action: Callable[[], object]) -> Exception:
        __tracebackhide__ = True
        error = self.refusal(action)
        assert error is not None, f"{what} must raise, and did so on no rank"
        return error

    def right_or_refused(self, call: Call) -> Exception | None:
        """Judge the call unless every member refuses it. Then give the error."""
        __tracebackhide__ = True
        return self.each_right_or_refused([call])[0]

    def each_right_or_refused(self, calls: Iterable[Call]) -> list[Exception | None]:
        """Makes all the calls before it judges any, so that a failure leaves no peer waiting."""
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
        """For "send" and "recv", where either end may refuse a layout by itself."""
        __tracebackhide__ = True
        exchange = self.prepare(call)
        try:
            exchange.finish()
        except Exception:
            # The other end still waits, and gets a plain tensor.
            exchange.check_guards()
            exchange = self.prepare(call.but(inputs="aligned", outputs="aligned"))
            exchange.finish()
        exchange.check()

    def working(self, calls: Iterable[Call]) -> list[Call]:
        """The calls that the backend neither declares unsupported nor refuses, each one judged.

        For a test that only borrows them, and so must not take the blame for their absence.
        """
        __tracebackhide__ = True
        return [call for call in calls if self.supports(call) and not self.right_or_refused(call)]

    def dtypes(self, operation: str, names: Iterable[str]) -> list[str]:
        """The ordinary dtype, which must work, and each dtype of `names` that works."""
        __tracebackhide__ = True
        usual = self.call(operation)
        self.check(usual)
        others = self.working(usual.but(dtype=name) for name in names if name != usual.dtype)
        return [usual.dtype, *(call.dtype for call in others)]

    def confirm_unsupported(self, names: Sequence[str], action: Callable[[], object]) -> NoReturn:
        """End the test as unsupported, once every member has seen the action raise."""
        __tracebackhide__ = True
        what = "+".join(names)
        self.must_refuse(f"{what}, which {self.world.backend} declares unsupported,", action)
        self.end_unsupported(what)

    def end_unsupported(self, what: str) -> NoReturn:
        __tracebackhide__ = True
        raise unsupported(f"{self.world.backend} has no {what}")

    def check_or_confirm_unsupported(self, call: Call) -> None:
        __tracebackhide__ = True
        if not self.supports(call):
            names = [name for name in call.needs if name not in needs_of(call.operation)]
            self.confirm_unsupported([call.operation, *names], self.prepare(call).finish)
        self.check(call)


def subgroups(world: World, *memberships: tuple[int, ...]) -> list[Party]:
    """Those of the groups that this rank is in. Tests that share a default group share them too."""
    made = _SUBGROUPS.setdefault(dist.group.WORLD, {})
    # Equal memberships in one call are groups of their own.
    keys = [(members, memberships[:at].count(members)) for at, members in enumerate(memberships)]
    for key in keys:
        if key not in made:
            made[key] = world.new_group(key[0])
    return [Party(world, key[0], made[key]) for key in keys if world.rank in key[0]]


@functools.cache
def _usual_dtype(backend: Backend, operation: str) -> str:
    usable = (name for name in _USUAL_DTYPES if backend.supports(*Call(operation, name).needs))
    return next(usable, "float32")
