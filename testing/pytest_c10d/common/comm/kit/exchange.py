"""One rank's side of a call: its buffers, what they must hold afterwards, and the call itself.

Every rank can rebuild all ranks' inputs from the `Call`, so a rank knows the right result without
asking its peers. An `Exchange` goes through four stages:

1. Plan. The operation's function in `plans.py` makes buffers with `input`, `scratch` and `output`.
   It then records the torch calls, named *steps*, with `collective`, `transfer` or `batch`. Nothing
   is sent yet, so a test can still change the arguments or swap the tensors.
2. `start` runs the steps. A step gets a function that turns its buffers into tensors, so the same
   step can use whole buffers, the slice of one repeat, or the slices of all repeats as a list.
3. `wait` waits for the handles that the steps returned. Unless the call is asynchronous, `start`
   has waited already.
4. `check` copies every buffer, overwrites it as a caller now may, and then judges the copies.
   Outputs must be right, inputs unchanged, and the guard elements around each tensor untouched.

All buffers are copied before any is judged, so a result that comes late has little time to arrive.
Since the buffers are overwritten, a backend that still reads an input sends wrong data, and
`check_left_alone` can later see whether the backend has written to a buffer again.

For example:

    exchange = party.prepare(party.call("all_reduce", async_op=True))
    exchange.start()
    exchange.wait()
    exchange.check()
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .... import World
from ... import compat
from ...guarded import Guarded, Layout, poison
from ...seeded import PREMUL_FACTOR, Wanted
from .call import COALESCED, Call, Table

_FILLER = 0x5A


class Exchange:
    """One call on one rank. A plan fills it in, and a test calls `start`, `wait` and `check`.

    `members` holds global ranks, while `rank` and `peers` are ranks of the group.
    """

    def __init__(
        self, call: Call, world: World, members: tuple[int, ...], group: dist.ProcessGroup | None
    ) -> None:
        self.call = call
        self.members = members
        self.group = group
        self.rank = members.index(world.rank)
        self.size = len(members)
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.is_root = self.rank == call.root
        self.outputs: list[Guarded] = []
        self.works: list[Any] = []
        self._world = world
        self._arguments: dict[str, object] = {}
        self._buffers: list[tuple[Guarded, Wanted | None, str]] = []
        self._steps: list[Callable[[Callable[[Any], Any]], Any]] = []

    def table(self, pieces: int = 1) -> Table:
        """Returns every rank's inputs to the call, with `pieces` pieces for each rank."""
        tolerance = self._world.backend.tolerance(self.call.dtype)
        return Table(self.call, self.members, pieces, tolerance)

    def input(self, values: torch.Tensor) -> Guarded:
        """Adds an input buffer, which must come back unchanged."""
        return self._buffer(values, Wanted(values), self.call.inputs, "input (must not change)")

    def scratch(self, values: torch.Tensor) -> Guarded:
        """Adds an input buffer that the backend may overwrite."""
        return self._buffer(values, None, self.call.inputs, "input")

    def output(self, wanted: Wanted | torch.Tensor, start: torch.Tensor | None = None) -> Guarded:
        """Adds a buffer that must end up as `wanted`.

        A buffer that is an input too begins with the values of `start`. Any other begins poisoned,
        which means that it differs from `wanted` in every bit.
        """
        wanted = wanted if isinstance(wanted, Wanted) else Wanted(wanted)
        if start is None:
            start = poison(wanted.values.to(getattr(torch, self.call.dtype)))
        role = f"output {len(self.outputs)}"
        self.outputs.append(self._buffer(start, wanted, self.call.outputs, role))
        return self.outputs[-1]

    def naming(self, keyword: str, rank: int) -> dict[str, int]:
        """Returns the argument that names a rank of the group, such as `src` or `group_src`."""
        if self.call.by_group_rank:
            return {f"group_{keyword}": rank}
        return {keyword: self.members[rank]}

    @property
    def reduce_op(self) -> Any:
        if self.call.reduce_op == "PREMUL_SUM":
            return compat.premul_sum(PREMUL_FACTOR)
        return getattr(dist.ReduceOp, self.call.reduce_op)

    def collective(self, *buffers: object, **arguments: object) -> None:
        """Records the step that calls the collective with these buffers and arguments."""
        function = compat.function(self.call.operation)
        arguments |= {"group": self.group, "async_op": self.call.async_op}
        self._arguments = arguments
        self._steps.append(lambda tensors: function(*tensors(list(buffers)), **arguments))

    def replace_arguments(self, **arguments: object) -> None:
        """Replaces keyword arguments of the collective that the plan has recorded."""
        self._arguments.update(arguments)

    def scale_inputs(self, factor: float) -> None:
        """Multiplies the inputs by `factor`, for a reduction that is to undo the scaling."""
        for index, (buffer, wanted, role) in enumerate(self._buffers):
            buffer.tensor.mul_(factor)
            if wanted and buffer not in self.outputs:
                self._buffers[index] = (buffer, Wanted(wanted.values * factor), role)

    def transfer(self, name: str, buffer: Guarded, peer: int) -> None:
        """Records a step that transfers one buffer. `name` is "send" or "recv"."""
        function = getattr(dist, f"i{name}" if self.call.async_op else name)
        arguments = {"group": self.group, **self.naming("dst" if name == "send" else "src", peer)}
        self._steps.append(lambda tensors: function(tensors(buffer), **arguments))

    def batch(self, transfers: list[tuple[Callable[..., Any], Guarded, int]]) -> None:
        """Records a `batch_isend_irecv`. Each transfer is a function, a buffer and a peer."""
        ops: list[tuple[Callable[..., Any], Guarded, dict[str, Any]]] = [
            (how, buffer, {"group": self.group, **self.naming("peer", peer)})
            for how, buffer, peer in transfers
        ]
        self._steps.append(
            lambda tensors: dist.batch_isend_irecv(
                [
                    dist.P2POp(how, tensor, **arguments)
                    for how, buffer, arguments in ops
                    for tensor in tensors([buffer])
                ]
            )
        )

    def tensors(self) -> list[torch.Tensor]:
        """Returns the tensors of all buffers, in the order in which the plan added them."""
        return [buffer.tensor for buffer, _, _ in self._buffers]

    def move_into(self, earlier: "Exchange") -> None:
        """Moves this call's values into the very tensors of an earlier call, as far as they go."""
        for (mine, _, _), (theirs, _, _) in zip(self._buffers, earlier._buffers, strict=False):
            mine.move_into(theirs)

    def drop_tensors(self) -> None:
        """Lets go of the tensors of a call in flight, and keeps only its handles.

        It then allocates as much memory again, which the call must leave alone.
        """
        lengths = [buffer.nbytes for buffer, _, _ in self._buffers]
        for held in (self._buffers, self.outputs, self._steps):
            held.clear()
        for length in lengths:
            filler = torch.full((length,), _FILLER, dtype=torch.uint8)
            self._buffer(
                filler, Wanted(filler), "whole", "memory taken after its tensors were dropped"
            )

    def start(self, repeat: int | None = None) -> None:
        """Makes the call, and waits for it unless it is asynchronous.

        With `repeat`, the call uses only that entry of each buffer's dimension 0.
        """
        __tracebackhide__ = True
        if self.call.coalescing in COALESCED:
            return self._start_coalesced()
        pick = _unbound if self.call.coalescing else functools.partial(_tensors, repeat)
        for step in self._steps:
            result = step(pick)
            if isinstance(result, list):
                self.works += result
            elif self.call.async_op:
                self.works.append(result)
        if not self.call.async_op:
            self.wait()

    def _start_coalesced(self) -> None:
        """Makes all repeats of the call inside torch's coalescing manager."""
        __tracebackhide__ = True
        device = self._world.device if self.call.coalescing == "device_coalescing" else None
        # Only the manager's handle counts, and no call may wait before the manager has ended.
        self._arguments["async_op"] = device is not None
        manage = dist.distributed_c10d._coalescing_manager
        with manage(self.group, device, self.call.async_op) as manager:
            for repeat, step in itertools.product(range(self.call.repeats), self._steps):
                step(functools.partial(_tensors, repeat))
        if self.call.async_op:
            self.works.append(manager)

    def wait(self) -> None:
        """Waits for each handle that the call has returned, and forgets the handles."""
        __tracebackhide__ = True
        works = self.works
        self.works = []
        for work in works:
            assert work is not None, f"{self} on rank {self._world.rank} returned no handle"
            work.wait()

    def finish(self) -> None:
        """Starts the call and waits for it."""
        __tracebackhide__ = True
        self.start()
        self.wait()

    def recycle(self) -> None:
        """Saves what each buffer holds for the checks, and then overwrites the buffer."""
        for buffer, _, _ in self._buffers:
            buffer.take()

    def check(self) -> None:
        """Checks the buffers as they are at this instant, and recycles them."""
        __tracebackhide__ = True
        self.recycle()
        for buffer, wanted, role in self._buffers:
            buffer.check(wanted, f"{self}, {role}", self._world.rank)

    def check_guards(self) -> None:
        """Checks that nothing has written outside the tensors, whatever values they hold."""
        __tracebackhide__ = True
        for buffer, _, role in self._buffers:
            buffer.check(None, f"{self}, {role}", self._world.rank)

    def check_left_alone(self) -> None:
        """Checks that nothing has written to the buffers since they were recycled."""
        __tracebackhide__ = True
        for buffer, _, role in self._buffers:
            buffer.check_left_alone(f"{self}, {role}", self._world.rank)

    def __str__(self) -> str:
        return str(self.call) + ("" if self.group is None else f" in group {list(self.members)}")

    def _buffer(
        self, values: torch.Tensor, wanted: Wanted | None, layout: Layout, role: str
    ) -> Guarded:
        salt = 11 * self._world.rank + len(self._buffers)
        buffer = Guarded(values, self._world.device, layout, salt, bool(self.call.coalescing))
        self._buffers.append((buffer, wanted, role))
        return self._buffers[-1][0]


def _tensors(repeat: int | None, argument: Any) -> Any:
    """Returns the argument with each buffer replaced by its tensor, or by one repeat's slice."""
    if isinstance(argument, Guarded):
        return argument.tensor if repeat is None else argument.tensor[repeat]
    return [_tensors(repeat, one) for one in argument] if isinstance(argument, list) else argument


def _unbound(argument: list[Any]) -> list[Any]:
    """Returns the list with each buffer replaced by the tensors of all its repeats."""
    parts = (
        one.tensor.unbind() if isinstance(one, Guarded) else [_unbound(one)] for one in argument
    )
    return list(itertools.chain.from_iterable(parts))
