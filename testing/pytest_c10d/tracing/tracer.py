import collections
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._compat import frames, torch_api
from ..protocol import trace
from ..protocol.text import cut
from ..protocol.trace import ANY_SOURCE, POINT_TO_POINT, GroupKey, Refusal, TracedCall
from ..unpatched import Real
from . import group_members, lines, threads
from .accounts import Group, Listener, Pretence, Wait
from .arguments import Reader, own_timeout
from .ring import Writer
from .rules.checker import RuleChecker

_MOST_GROUPS = 256
_MOST_WORKS = 4096
_GLOO_FOR_NOW = "".join(["gl", "oo"])
"""What `get_backend` gives where a cluster would have NCCL. It is told apart by its identity."""


class Tracer:
    """Keeps a rank's account of its groups and calls. `hooks` feeds it, `sampler` reads it."""

    writer: Writer
    """Set by the sampler, since a fork server makes the tracer before there is a rank."""

    def __init__(self) -> None:
        self.groups: dict[GroupKey, Group] = {}
        self.lists_all_groups = True
        self.waits: dict[int, Wait] = {}
        """What each thread is in. A call made from within another is the backend's own."""
        self.serial = self.taken = 0
        """Of the last call that was begun, and of the last that the backend has taken."""
        self.main = Real.thread_id()
        self.checker: RuleChecker | None = None
        self.listeners: list[Listener] = []
        self.place = (0, 0)
        """This rank's number and world size. Without a runner, the first default group tells."""
        self.unchecked: set[str] = set()
        """What this test's trace has been told of already."""
        self._serials = itertools.count(1)
        self._by_id: dict[int, Group] = {}
        self._made: collections.Counter[tuple[tuple[int, ...], str]] = collections.Counter()
        self._works: dict[int, tuple[weakref.ref[Any], TracedCall, Group | None]] = {}
        self._world: Group | None = None
        """The default group, if its members are known."""
        self._unplaced: Callable[[], Group | None] | None = None
        """Finds the members of a default group that is not the runner's, once it is made."""

    def forget_groups(self) -> None:
        """Kept ranks have served different tests, and must count the next one's groups alike."""
        self.groups, self.lists_all_groups = {}, True
        self._made.clear()

    def begin_call(
        self,
        process_group: Any,
        op: str,
        read: Reader,
        arguments: tuple[Any, ...],
        *,
        is_functional: bool = False,
    ) -> Wait | None:
        thread = Real.thread_id()
        if thread in self.waits:
            return None
        for listener in self.listeners:
            listener.before_call()
        try:
            fields = read(*arguments)
        except Exception:
            # The backend is about to refuse these arguments, in words of its own.
            fields = {}
        name, fields["line"], purpose = lines.locate(sys._getframe(1))
        if is_functional and purpose in (None, "gradients"):
            purpose = "functional"
        if purpose:
            fields["purpose"] = purpose
        if purpose == "fsdp":
            fields["module"] = lines.fsdp_module(sys._getframe(1))
        if name != op:
            fields["name"] = name
        group = self._by_id.get(id(process_group))
        if group is not None and group.trusted:
            self._place_call(group, process_group, op, fields)
        else:
            fields.pop("exchange", None)
        # The last but one, for monitored_barrier.
        fields["timeout"] = own_timeout(arguments[-2:])
        if (handled := sys.exc_info()[1]) is not None:
            fields["handling"] = _first_line(handled)
        if thread != self.main:
            fields["thread"] = known_as = threads.describe(thread, purpose)
            if fields["line"] == trace.NOWHERE:
                fields["line"] = ("", 0, known_as)
        self.serial = fields["serial"] = next(self._serials)
        call = TracedCall(op, **fields)
        if self.checker and group and group.would_use_nccl(call, arguments):
            call = self.checker.with_queue_entry(call, self.place[0], arguments)
        elif self.checker and group and group.is_for_the_cpu and not Pretence.is_on_nccl:
            self._leave_unchecked(f"{group.origin}, which asks for gloo", by_the_rules=True)
        if not group:
            self._leave_unchecked("calls on a group whose members are not known")
        elif not (group.trusted or group.gave_up):
            self._leave_unchecked("calls on a group whose backend does not count its calls")
        self.writer.append(call)
        is_async = arguments and getattr(arguments[-1], "asyncOp", op != "monitored_barrier")
        return self._begin(Wait(call, group, None, Real.monotonic(), True, not is_async))

    def end_call(
        self, process_group: Any, wait: Wait, work: Any, given: Any, *, from_cpp: bool = False
    ) -> Any:
        """Gives the handle for the caller."""
        self._catch_up(process_group, wait)
        self.taken = wait.call.serial
        del self.waits[Real.thread_id()]
        if len(self._works) >= _MOST_WORKS:
            oldest = self._works.pop(next(iter(self._works)))
            if self.checker and oldest[1].serial in self.checker.flights:
                what = f"the waits for calls that were over {_MOST_WORKS:,} calls old"
                self._leave_unchecked(what, by_the_rules=True)
        if hasattr(type(work), "wait") and type(work).__weakrefoffset__:
            self._works[id(work)] = (weakref.ref(work), wait.call, wait.group)
        if self.checker and wait.group and wait.call.entry is not None:
            call = wait.call._replace(group=wait.group.key)
            work = self.checker.on_call(call, given, work, from_cpp=from_cpp)
        for listener in self.listeners:
            listener.ended(wait, is_awaited_in_cpp=from_cpp)
        return work

    def in_this_world(self, ranks: Sequence[int]) -> tuple[int, ...]:
        """From ranks of the default group to the traces' own numbers. Empty if they are unknown."""
        members = self._world.members if self._world else ()
        is_known = all(rank < len(members) for rank in ranks)
        return tuple(sorted(members[rank] for rank in ranks)) if is_known else ()

    def name_backend(self, process_group: Any, name: str) -> str:
        group = self._by_id.get(id(process_group))
        return _GLOO_FOR_NOW if name == "gloo" and group and not group.is_for_the_cpu else name

    def call_of(self, work: Any) -> TracedCall | None:
        known = self._works.get(id(work))
        return known[1] if known and known[0]() is work else None

    def fail_call(self, process_group: Any, wait: Wait) -> None:
        if self.checker:
            self.checker.on_refusal()
        self.writer.append(Refusal(wait.call.serial))
        if (group := wait.group) and wait.call.group:
            if group.sequence is None or group.unseen(process_group):
                group.trusted, group.gave_up = False, True
            elif wait.call.position is not None:
                group.issued -= 1
        del self.waits[Real.thread_id()]
        for listener in self.listeners:
            listener.ended(wait, raised=True)

    def begin_wait(self, work: Any, arguments: tuple[Any, ...]) -> Wait | None:
        thread = Real.thread_id()
        known = self._works.get(id(work))
        if thread in self.waits or known is None or known[0]() is not work:
            return None
        return self._wait(known[1], known[2], own_timeout(arguments))

    def begin_store_wait(self, store: Any, arguments: tuple[Any, ...]) -> Wait | None:
        if Real.thread_id() in self.waits:
            return None
        return self._wait(TracedCall(trace.STORE), None, own_timeout((*arguments[-1:], store)))

    def fail_future(self) -> None:
        """A future has raised. It does not tell its group, so every group is in doubt."""
        for group in self.groups.values():
            group.gave_up = True

    def end_wait(self, wait: Wait, *, raised: bool) -> None:
        if raised and wait.group:
            wait.group.trusted, wait.group.gave_up = False, True
        del self.waits[Real.thread_id()]
        if self.checker:
            self.checker.on_wait(wait.call)
        for listener in self.listeners:
            listener.ended(wait, raised=raised)

    def begin_group(
        self,
        name: str,
        ranks: Sequence[int],
        size: int,
        rank: Any,
        timeout: Any,
        store: Any,
        backend: Any,
        description: str | None,
    ) -> Wait:
        seconds, making = timeout and timeout.total_seconds(), None
        if not ranks:
            group = self._world = self._begin_world(str(name), size, rank, seconds, store)
        elif world := self._world:
            members = tuple(world.members[member] for member in ranks)
            making = (world.key, str(name), members)
            is_member = self.place[0] in members
            group = self._add_group(members, str(name), members, seconds) if is_member else None
        else:
            group = None
        if group and (caller := lines.in_c10d("new_group")):
            asked = frames.backend_asked_for(caller)
            is_gloo = str(asked).lower() in ("gloo", "cpu:gloo")
            group.is_for_the_cpu = is_gloo and asked is not _GLOO_FOR_NOW
        dimension = torch_api.mesh_dimension(description)
        if group:
            group.dimension = dimension
            group.is_mixed = "cpu:" in str(backend).lower() and "," in str(backend)
        function, line, _ = lines.locate(sys._getframe(2))
        if group:
            group.origin = f"the group made at {os.path.basename(line[0])}:{line[1]}"
        self.serial = serial = next(self._serials)
        call = TracedCall(trace.NEW_GROUP, group.key if group else None, name=function, line=line)
        call = call._replace(serial=serial, making=making, dimension=dimension)
        if lines.owner_of(line[0]) != "runner":
            self.writer.append(call)
        return self._wait(call, group, None)

    def end_group(self, wait: Wait, process_group: Any, *, sees_every_call: bool) -> None:
        self.end_wait(wait, raised=process_group is None)
        group, find, self._unplaced = wait.group, self._unplaced, None
        if find and process_group is not None:
            group = self._world = find()
            self.lists_all_groups &= group is not None
        if group is not None and process_group is not None:
            self._know(process_group, group, sees_every_call)

    def add_split(self, parent: Any, ranks: Sequence[int], process_group: Any) -> None:
        """Notes a group that was cut out of another. `ranks` count within that one."""
        if (whole := self._by_id.get(id(parent))) and process_group is not None:
            members = tuple(whole.members[rank] for rank in ranks)
            timeout = torch_api.group_timeout(process_group)
            group = self._add_group(members, process_group.group_name, members, timeout)
            group.is_for_the_cpu, group.is_mixed = whole.is_for_the_cpu, whole.is_mixed
            group.origin = f"a split of {whole.origin}"
            self._know(process_group, group, sees_every_call=False)

    def _know(self, process_group: Any, group: Group, sees_every_call: bool) -> None:
        identity = id(process_group)
        self._by_id[identity] = group
        group.reference = weakref.ref(process_group, lambda _: self._by_id.pop(identity, None))
        group.sequence = torch_api.sequence_number(process_group)
        # Otherwise calls from C++ would pass uncounted, and put every later position wrong.
        group.trusted = sees_every_call or group.sequence is not None

    def end_of_group(self, process_group: Any) -> None:
        if group := self._by_id.get(id(process_group)):
            unseen = group.unseen(process_group)
            group.issued, group.hidden = group.issued + unseen, group.hidden + unseen
            group.sequence, group.destroyed = None, True
            if self.checker:
                self.checker.complete(lambda flight: flight.communicator[0] == group.key)

    def _begin_world(
        self, name: str, size: int, rank: int, timeout: float | None, store: Any
    ) -> Group | None:
        self.place = self.place if self.place[1] else (rank, size)
        if (rank, size) == self.place:
            return self._add_group((), name, tuple(range(size)), timeout)
        is_signed = 1 < size <= self.place[1]
        if is_signed:
            group_members.sign(store, rank, self.place[0])

        def find() -> Group | None:
            alone = (self.place[0],) if size == 1 else ()
            members = group_members.read(store, size) if is_signed else alone
            return self._add_group(members, name, members, timeout) if members else None

        self._unplaced = find
        return None

    def _add_group(
        self, label: tuple[int, ...], name: str, members: tuple[int, ...], timeout: float | None
    ) -> Group:
        key = (label, name, self._made[label, name])
        self._made[label, name] += 1
        self.groups[key] = group = Group(key, members, timeout)
        if len(self.groups) > _MOST_GROUPS:
            self._forget_a_group()
        return group

    def _wait(self, call: TracedCall, group: Group | None, timeout: float | None) -> Wait:
        return self._begin(Wait(call, group, timeout, Real.monotonic(), False))

    def _begin(self, wait: Wait) -> Wait:
        self.waits[Real.thread_id()] = wait
        for listener in self.listeners:
            listener.began(wait)
        return wait

    def _place_call(
        self, group: Group, process_group: Any, op: str, fields: dict[str, Any]
    ) -> None:
        if unseen := group.unseen(process_group):
            assert group.sequence is not None
            group.sequence += unseen
            group.issued += unseen
            group.hidden += unseen
        members = group.members
        for role in ("root", "peer"):
            if role in fields and 0 <= fields[role] < len(members):
                fields[role] = members[fields[role]]
            elif role in fields and (role, fields[role]) != ("peer", ANY_SOURCE):
                del fields[role]
        if fields.get("exchange"):
            fields["exchange"] = (members.index(self.place[0]), *fields["exchange"])
        fields.update(group=group.key, group_size=len(members), hidden=group.hidden)
        fields["dimension"] = group.dimension
        if op not in POINT_TO_POINT:
            fields["position"] = group.issued
            group.issued += 1

    def _catch_up(self, process_group: Any, wait: Wait) -> None:
        group = wait.group
        if group is None or group.sequence is None:
            return
        counted = group.unseen(process_group)
        group.sequence += counted
        # Gloo makes some collectives out of several, and monitored_barrier out of transfers.
        if counted > 1 and wait.call.position is not None and wait.call.op != "monitored_barrier":
            group.issued += counted - 1

    def _leave_unchecked(self, what: str, *, by_the_rules: bool = False) -> None:
        if what not in self.unchecked:
            self.unchecked.add(what)
            self.writer.append(trace.Unchecked(what, by_the_rules))

    def _forget_a_group(self) -> None:
        gone = (key for key, group in self.groups.items() if group.destroyed)
        if not self.groups.pop(next(gone, next(iter(self.groups)))).destroyed:
            self._leave_unchecked(f"unmatched calls on all but the last {_MOST_GROUPS} groups")
        self.lists_all_groups = False


def _first_line(error: BaseException) -> str:
    # Its arguments, since its `__str__` is the test's code.
    text = error.args[0] if error.args and type(error.args[0]) is str else ""
    return cut(f"{type(error).__name__}: {text}".partition("\n")[0].rstrip(": "), 200)
