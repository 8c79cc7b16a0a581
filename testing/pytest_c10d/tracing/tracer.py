"""Keeps track of a rank's process groups and calls, and writes each call to the rank's trace.

The diagnosis compares the traces of all ranks. For that it must know which call of one rank meets
which call of another, and what each rank is waiting for. The tracer supplies both, without any
communication on the traced groups.

The wrappers in `hooks` and `operators` call the tracer before and after everything that can block:

    a collective, send or recv    begin_call, then end_call, or fail_call if the backend raises
    a wait on a call's handle     begin_wait, then end_wait
    a wait in a store             begin_store_wait, then end_wait
    the making of a group         begin_group, then end_group

Between the two steps, `Tracer.waits` holds a `Wait` for the thread. `sampler` reads those waits
from its own thread, and so can say what a blocked rank is blocked in.

A call is identified by two numbers. Its *serial* counts the calls of this process, on all groups.
Its *position* counts the collectives that came before it on its own group. Collectives with the
same group and position on different ranks are the ones that meet. Sends and receives have none.

    dist.all_reduce(x)             position 0 on the default group
    dist.send(x, dst=1)            no position
    (C++ makes two collectives)    positions 1 and 2, which are not in the trace
    dist.barrier()                 position 3, with hidden=2

The tracer learns of such *hidden* calls from the backend, which keeps its own count of the calls
on each group, the sequence number. Whatever that count has gained between two traced calls is
added to the position.

These invariants hold:

- A call is written before the backend gets it, so the trace has a call that hangs or crashes. If
  the backend refuses the call, a `Refusal` follows it in the trace.
- A thread is in at most one traced call or wait. A call that is made from within another is part
  of the backend's work, and is not traced.
- Only a *trusted* group gives its calls positions. A group is trusted if its backend counts calls
  or the tracer sees every call, and until an error puts the count in doubt. A call on any other
  group is written with no group, so the diagnosis matches it with nothing.
- On a trusted group, roots and peers are written as ranks of the test's world, not of the group.
- Memory is bounded, since only the latest groups and handles are remembered. Where a check is lost
  by that, an `Unchecked` record says so.

`begin_call` and `end_call` run for every call of the program, so they must stay cheap.
"""

import collections
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from datetime import timedelta

    from torch.distributed import ProcessGroup, Store

_MOST_GROUPS = 256
_MOST_WORKS = 4096
_GLOO_FOR_NOW = "".join(["gl", "oo"])
"""The backend name that `get_backend` returns for a gloo group that would be NCCL on a cluster.

The string equals "gloo" but is a separate object. So when the program passes it on to `new_group`,
the tracer can tell by identity that the program did not ask for gloo itself.
"""


class Tracer:
    """The record of one rank's groups, calls and waits. `hooks` feeds it, `sampler` reads it."""

    writer: Writer
    """The writer of the trace file.

    The sampler sets it, since a fork server makes the tracer before there is a rank.
    """

    def __init__(self) -> None:
        self.groups: dict[GroupKey, Group] = {}
        self.lists_all_groups = True
        self.waits: dict[int, Wait] = {}
        """The call or wait that each thread is inside, by thread id."""
        self.serial = 0
        """The serial of the last call that was begun."""
        self.taken = 0
        """The serial of the last call that the backend has accepted."""
        self.main = Real.thread_id()
        self.checker: RuleChecker | None = None
        self.listeners: list[Listener] = []
        self.place = (0, 0)
        """This process's rank and world size.

        Without a runner, the first default group sets them.
        """
        self.unchecked: set[str] = set()
        """The gaps in the checks that have already been written to this test's trace."""
        self._serials = itertools.count(1)
        self._by_id: dict[int, Group] = {}
        self._made: collections.Counter[tuple[tuple[int, ...], str]] = collections.Counter()
        self._works: dict[int, tuple[weakref.ref[Any], TracedCall, Group | None]] = {}
        self._world: Group | None = None
        """The default group, if its members are known."""
        self._unplaced: Callable[[], Group | None] | None = None
        """A function that finds the members of the default group being made, once it exists.

        It is set only for a default group whose rank or size differs from the runner's.
        """

    def forget_groups(self) -> None:
        """Forgets all groups, and restarts the count that goes into their keys.

        Kept ranks have served different tests, but must give the next test's groups the same keys.
        """
        self.groups = {}
        self.lists_all_groups = True
        self._made.clear()

    def begin_call(
        self,
        process_group: "ProcessGroup",
        op: str,
        read: Reader,
        arguments: tuple[Any, ...],
        *,
        is_functional: bool = False,
    ) -> Wait | None:
        """Writes a call to the trace, just before the backend gets it, and returns its `Wait`.

        Returns None if the thread is already inside a traced call or wait.
        """
        thread = Real.thread_id()
        if thread in self.waits:
            return None
        for listener in self.listeners:
            listener.before_call()
        try:
            fields = read(*arguments)
        except Exception:
            # The backend is about to refuse these arguments, with an error message of its own.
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
        # The timeout is in the last argument, or for monitored_barrier in the last but one.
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
        self,
        process_group: "ProcessGroup",
        wait: Wait,
        work: Any,
        given: Any,
        *,
        from_cpp: bool = False,
    ) -> Any:
        """Notes that the backend has accepted a call, and returns the handle for the caller.

        That handle is `work`, unless the rule checker replaces it.
        """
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
        """Converts ranks of the default group to the ranks that the traces use, in sorted order.

        The result is empty if the default group's members are not known.
        """
        members = self._world.members if self._world else ()
        is_known = all(rank < len(members) for rank in ranks)
        return tuple(sorted(members[rank] for rank in ranks)) if is_known else ()

    def name_backend(self, process_group: "ProcessGroup", name: str) -> str:
        """Returns the name that `get_backend` is to give for a group. See `_GLOO_FOR_NOW`."""
        group = self._by_id.get(id(process_group))
        return _GLOO_FOR_NOW if name == "gloo" and group and not group.is_for_the_cpu else name

    def call_of(self, work: Any) -> TracedCall | None:
        """Returns the call that gave the handle `work`, or None if the handle is not known."""
        known = self._works.get(id(work))
        return known[1] if known and known[0]() is work else None

    def fail_call(self, process_group: "ProcessGroup", wait: Wait) -> None:
        """Notes that the backend raised as it was given a call.

        If the backend is known not to have counted the call, the call's position is free again.
        Otherwise the group is no longer trusted.
        """
        if self.checker:
            self.checker.on_refusal()
        self.writer.append(Refusal(wait.call.serial))
        if (group := wait.group) and wait.call.group:
            if group.sequence is None or group.unseen(process_group):
                group.trusted = False
                group.gave_up = True
            elif wait.call.position is not None:
                group.issued -= 1
        del self.waits[Real.thread_id()]
        for listener in self.listeners:
            listener.ended(wait, raised=True)

    def begin_wait(self, work: Any, arguments: tuple[Any, ...]) -> Wait | None:
        """Notes that this thread begins to wait on a call's handle, and returns the `Wait`.

        Returns None if the handle is not known, or the thread is already inside a call or wait.
        """
        thread = Real.thread_id()
        known = self._works.get(id(work))
        if thread in self.waits or known is None or known[0]() is not work:
            return None
        return self._wait(known[1], known[2], own_timeout(arguments))

    def begin_store_wait(self, store: "Store", arguments: tuple[Any, ...]) -> Wait | None:
        """Notes that this thread begins to wait in a store, and returns the `Wait`.

        Returns None if the thread is already inside a call or wait.
        """
        if Real.thread_id() in self.waits:
            return None
        return self._wait(TracedCall(trace.STORE), None, own_timeout((*arguments[-1:], store)))

    def fail_future(self) -> None:
        """Notes that a future raised. A future does not name its group, so all are put in doubt."""
        for group in self.groups.values():
            group.gave_up = True

    def end_wait(self, wait: Wait, *, raised: bool) -> None:
        """Notes that this thread's wait is over. If the wait raised, its group loses trust."""
        if raised and wait.group:
            wait.group.trusted = False
            wait.group.gave_up = True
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
        timeout: "timedelta | None",
        store: "Store",
        backend: str,
        description: str | None,
    ) -> Wait:
        """Notes that torch begins to make a process group, and returns the `Wait` for that.

        `ranks` are the members' ranks in the default group, and are empty for a default group.
        """
        seconds = None if timeout is None else timeout.total_seconds()
        making = None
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

    def end_group(
        self, wait: Wait, process_group: "ProcessGroup | None", *, sees_every_call: bool
    ) -> None:
        """Notes that the making of a group is over. `process_group` is None if none was made."""
        self.end_wait(wait, raised=process_group is None)
        group = wait.group
        find = self._unplaced
        self._unplaced = None
        if find and process_group is not None:
            group = self._world = find()
            self.lists_all_groups &= group is not None
        if group is not None and process_group is not None:
            self._register(process_group, group, sees_every_call)

    def add_split(
        self, parent: "ProcessGroup", ranks: Sequence[int], process_group: "ProcessGroup | None"
    ) -> None:
        """Notes a group that was split off `parent`. `ranks` are ranks within `parent`."""
        if (whole := self._by_id.get(id(parent))) and process_group is not None:
            members = tuple(whole.members[rank] for rank in ranks)
            timeout = torch_api.group_timeout(process_group)
            group = self._add_group(members, process_group.group_name, members, timeout)
            group.is_for_the_cpu = whole.is_for_the_cpu
            group.is_mixed = whole.is_mixed
            group.origin = f"a split of {whole.origin}"
            self._register(process_group, group, sees_every_call=False)

    def _register(self, process_group: "ProcessGroup", group: Group, sees_every_call: bool) -> None:
        """Links torch's process group to the tracer's record of it."""
        identity = id(process_group)
        self._by_id[identity] = group
        group.reference = weakref.ref(process_group, lambda _: self._by_id.pop(identity, None))
        group.sequence = torch_api.sequence_number(process_group)
        # In any other group, calls from C++ would go uncounted and make later positions wrong.
        group.trusted = sees_every_call or group.sequence is not None

    def end_of_group(self, process_group: "ProcessGroup") -> None:
        """Notes that a group is about to be shut down or aborted, and takes its final count."""
        if group := self._by_id.get(id(process_group)):
            unseen = group.unseen(process_group)
            group.issued += unseen
            group.hidden += unseen
            group.sequence = None
            group.destroyed = True
            if self.checker:
                self.checker.complete(lambda flight: flight.communicator[0] == group.key)

    def _begin_world(
        self, name: str, size: int, rank: int, timeout: float | None, store: "Store"
    ) -> Group | None:
        """Adds a default group that is about to be made, and returns its record.

        Returns None if the group's rank or size is not this process's own. `end_group` then finds
        the members.
        """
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
        self, group: Group, process_group: "ProcessGroup", op: str, fields: dict[str, Any]
    ) -> None:
        """Adds a call's group and position to `fields`, and makes its root or peer a world rank."""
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

    def _catch_up(self, process_group: "ProcessGroup", wait: Wait) -> None:
        """Adopts what the backend has counted during a traced call, since none of it is hidden."""
        group = wait.group
        if group is None or group.sequence is None:
            return
        counted = group.unseen(process_group)
        group.sequence += counted
        # Gloo makes some collectives out of several, and monitored_barrier out of transfers.
        if counted > 1 and wait.call.position is not None and wait.call.op != "monitored_barrier":
            group.issued += counted - 1

    def _leave_unchecked(self, what: str, *, by_the_rules: bool = False) -> None:
        """Writes to the trace, once in a test, that the checks could not look at `what`."""
        if what not in self.unchecked:
            self.unchecked.add(what)
            self.writer.append(trace.Unchecked(what, by_the_rules))

    def _forget_a_group(self) -> None:
        """Forgets the oldest destroyed group, or the oldest group if none is destroyed."""
        gone = (key for key, group in self.groups.items() if group.destroyed)
        oldest = next(iter(self.groups))
        forgotten = self.groups.pop(next(gone, oldest))
        if not forgotten.destroyed:
            self._leave_unchecked(f"unmatched calls on all but the last {_MOST_GROUPS} groups")
        self.lists_all_groups = False


def _first_line(error: BaseException) -> str:
    """Returns an error's type and the first line of its message, cut to a bounded length."""
    # The text comes from `args`, since calling the error's `__str__` could run the test's code.
    text = error.args[0] if error.args and type(error.args[0]) is str else ""
    return cut(f"{type(error).__name__}: {text}".partition("\n")[0].rstrip(": "), 200)
