"""Makes meshes from existing groups, and checks that a mesh talks to the right ranks.

A layout is a tensor of ranks in the shape of a mesh. A line is the ranks along one dimension of a
layout, which form one group.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ... import World
from ..compare import assert_values


def grid(*shape: int) -> Tensor:
    """Returns a layout of this shape that holds the ranks in order."""
    return torch.arange(torch.Size(shape).numel()).view(shape)


def own_groups(world: World, layout: Tensor) -> list[Any]:
    """Makes a group for every line of the layout, and returns those that hold this rank."""
    made = [
        (line, world.new_group(line)) for dim in range(layout.dim()) for line in _lines(layout, dim)
    ]
    return [group for line, group in made if world.rank in line]


def from_groups(world: World, layout: Tensor, names: tuple[str, ...]) -> DeviceMesh:
    """Makes the layout's groups, and returns the mesh that `from_group` makes of them."""
    groups = own_groups(world, layout)
    return DeviceMesh.from_group(groups, world.device.type, layout, mesh_dim_names=names)


def coordinate(world: World, layout: Tensor) -> list[int]:
    """Returns this rank's index in each dimension of the layout."""
    return (layout == world.rank).nonzero()[0].tolist()


def through(world: World, layout: Tensor, dims: Sequence[int]) -> Tensor:
    """Returns the layout's line or plane that runs through this rank along these dimensions."""
    place = coordinate(world, layout)
    return layout[tuple(slice(None) if dim in dims else at for dim, at in enumerate(place))]


def check_mesh(
    world: World, mesh: DeviceMesh, layout: Tensor, names: tuple[str, ...] | None
) -> None:
    """Asserts that a mesh describes the layout, and that its collectives reach the right ranks."""
    assert mesh.mesh.tolist() == layout.tolist()
    assert mesh.mesh_dim_names == names
    assert (mesh.device_type, tuple(mesh.shape)) == (world.device.type, tuple(layout.shape))
    assert list(mesh.get_coordinate() or ()) == coordinate(world, layout)
    for dim in range(layout.dim()):
        group = mesh.get_group(dim)
        line = through(world, layout, [dim]).tolist()
        if names:
            assert mesh.get_group(names[dim]) is group
        assert dist.get_process_group_ranks(group) == line
        assert mesh.get_local_rank(dim) == line.index(world.rank)
        _check_collectives(world, group, line, f"along dimension {dim} (ranks {line})")


def _check_collectives(world: World, group: dist.ProcessGroup, line: list[int], where: str) -> None:
    def mark(rank: int) -> Tensor:
        # Each rank has its own power of two, so that a sum tells exactly which ranks took part.
        return torch.tensor([2.0**rank, -3 * 2.0**rank], device=world.device)

    marks = torch.stack([mark(rank) for rank in line])
    if world.backend.supports("all_reduce", "SUM", "float32"):
        total = mark(world.rank)
        dist.all_reduce(total, group=group)
        atol = world.backend.tolerance(torch.float32) * float(marks.abs().sum())
        assert_values(total, marks.sum(0), f"all_reduce {where}", atol=atol)
    if world.backend.supports("all_gather", "float32"):
        slots = [torch.zeros_like(one) for one in marks]
        dist.all_gather(slots, mark(world.rank), group=group)
        assert_values(torch.stack(slots), marks, f"all_gather {where}")
    if world.backend.supports("broadcast", "float32"):
        received = mark(world.rank)
        dist.broadcast(received, line[-1], group=group)
        assert_values(received, marks[-1], f"broadcast {where}")


def _lines(layout: Tensor, dim: int) -> list[list[int]]:
    return layout.movedim(dim, -1).reshape(-1, layout.shape[dim]).tolist()
