"""What each operation means: which buffers a rank passes, and what each must hold afterwards.

A plan is a function with the name of its operation. It adds buffers and steps to an `Exchange`, and
communicates nothing itself.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

from ...seeded import Wanted
from .exchange import Exchange

PLANS: dict[str, Callable[[Exchange], None]] = {}


def _plan(function: Callable[[Exchange], None]) -> Callable[[Exchange], None]:
    """Adds a function to `PLANS` under its own name."""
    PLANS[function.__name__] = function
    return function


@_plan
def all_reduce(x: Exchange) -> None:
    table = x.table()
    x.collective(x.output(table.reduced(), table.piece(x.rank)), op=x.reduce_op)


@_plan
def all_reduce_coalesced(x: Exchange) -> None:
    table = x.table(_count(x))
    buffers = []
    for index in range(_count(x)):
        values, error = table.reduced(index)
        wanted = Wanted(_cut(x, values, index), None if error is None else _cut(x, error, index))
        buffers.append(x.output(wanted, _cut(x, table.piece(x.rank, index), index)))
    x.collective(buffers, op=x.reduce_op)


@_plan
def reduce(x: Exchange) -> None:
    table = x.table()
    mine = table.piece(x.rank)
    buffer = x.output(table.reduced(), mine) if x.is_root else x.scratch(mine)
    x.collective(buffer, op=x.reduce_op, **x.naming("dst", x.call.root))


@_plan
def reduce_scatter(x: Exchange) -> None:
    table = x.table(x.size)
    inputs = [x.input(table.piece(x.rank, to)) for to in range(x.size)]
    x.collective(x.output(table.reduced(x.rank)), inputs, op=x.reduce_op)


@_plan
def reduce_scatter_single(x: Exchange) -> None:
    table = x.table(x.size)
    mine = table.joined([table.piece(x.rank, to) for to in range(x.size)])
    x.collective(x.output(table.reduced(x.rank)), x.input(mine), op=x.reduce_op)


@_plan
def broadcast(x: Exchange) -> None:
    sent = x.table().piece(x.call.root)
    x.collective(x.input(sent) if x.is_root else x.output(sent), **x.naming("src", x.call.root))


@_plan
def all_gather(x: Exchange) -> None:
    table = x.table()
    outputs = [x.output(table.piece(rank)) for rank in range(x.size)]
    x.collective(outputs, x.input(table.piece(x.rank)))


@_plan
def all_gather_single(x: Exchange) -> None:
    table = x.table()
    output = x.output(table.joined([table.piece(rank) for rank in range(x.size)]))
    x.collective(output, x.input(table.piece(x.rank)))


@_plan
def all_gather_coalesced(x: Exchange) -> None:
    table = x.table(_count(x))
    indices = range(_count(x))
    pieces = [[_cut(x, table.piece(rank, i), i) for i in indices] for rank in range(x.size)]
    outputs = [[x.output(piece) for piece in of_rank] for of_rank in pieces]
    x.collective(outputs, [x.input(piece) for piece in pieces[x.rank]])


@_plan
def gather(x: Exchange) -> None:
    table = x.table()
    outputs = [x.output(table.piece(rank)) for rank in range(x.size)] if x.is_root else None
    x.collective(x.input(table.piece(x.rank)), outputs, **x.naming("dst", x.call.root))


@_plan
def scatter(x: Exchange) -> None:
    table = x.table(x.size)
    root = x.call.root
    inputs = [x.input(table.piece(root, to)) for to in range(x.size)] if x.is_root else None
    x.collective(x.output(table.piece(root, x.rank)), inputs, **x.naming("src", root))


@_plan
def all_to_all(x: Exchange) -> None:
    table = x.table(x.size)
    outputs = [x.output(table.piece(rank, x.rank)) for rank in range(x.size)]
    x.collective(outputs, [x.input(table.piece(x.rank, to)) for to in range(x.size)])


@_plan
def all_to_all_single(x: Exchange) -> None:
    table = x.table(x.size)
    received = [table.piece(rank, x.rank) for rank in range(x.size)]
    sent = [table.piece(x.rank, to) for to in range(x.size)]
    splits = []
    if x.call.rows:
        splits = [[len(piece) for piece in side] for side in (received, sent)]
    x.collective(x.output(table.joined(received)), x.input(table.joined(sent)), *splits)


@_plan
def send(x: Exchange) -> None:
    table = x.table(x.size)
    root = x.call.root
    if not x.is_root:
        x.transfer("recv", x.output(table.piece(root, x.rank)), root)
        return
    for peer in x.peers:
        x.transfer("send", x.input(table.piece(root, peer)), peer)


@_plan
def recv(x: Exchange) -> None:
    table = x.table()
    root = x.call.root
    if not x.is_root:
        x.transfer("send", x.input(table.piece(x.rank)), root)
        return
    for peer in reversed(x.peers):
        x.transfer("recv", x.output(table.piece(peer)), peer)


@_plan
def batch_isend_irecv(x: Exchange) -> None:
    table = x.table(x.size)
    sends = [(dist.isend, x.input(table.piece(x.rank, peer)), peer) for peer in x.peers]
    receives = [(dist.irecv, x.output(table.piece(peer, x.rank)), peer) for peer in x.peers]
    x.batch([*sends, *receives])


def _count(x: Exchange) -> int:
    """Returns how many buffers a coalesced call has.

    In a batch, each buffer holds one tensor for every repeat.
    """
    return 2 if x.call.coalescing else 3


def _cut(x: Exchange, piece: torch.Tensor, index: int) -> torch.Tensor:
    """Cuts a piece so that a coalesced call's tensors differ in length, in no order of size."""
    if not x.call.shape:
        return piece
    length = x.call.shape[-1]
    return piece[..., : ((length + 1) // 2, length, (length + 2) // 3)[index]]
