"""Tests of making a DeviceMesh."""

from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ... import World
from .layouts import check_mesh, coordinate, from_groups, grid, own_groups, through

_PLANE = ("replicate", "shard")
_CUBE = ("data", "pipeline", "tensor")


def _assert_like_direct(world: World, mesh: DeviceMesh) -> None:
    """Asserts that `init_device_mesh` makes an equal mesh, if the backend supports that call."""
    if world.backend.supports("init_device_mesh"):
        names = mesh.mesh_dim_names
        direct = init_device_mesh(world.device.type, tuple(mesh.shape), mesh_dim_names=names)
        assert mesh == direct
        assert mesh.get_coordinate() == direct.get_coordinate()
        for name in names or ():
            assert mesh[name] == direct[name]


class ConstructionTests:
    """Tests of making a mesh, above all from groups that exist already."""

    @pytest.mark.c10d_needs("init_device_mesh")
    def test_mesh_init_device_mesh(self, world: World) -> None:
        """`init_device_mesh` lays the ranks out in order, with a group along each dimension."""
        for shape, names in (((4,), None), ((2, 2), _PLANE), ((1, 4), _PLANE)):
            mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
            check_mesh(world, mesh, grid(*shape), names)

    @pytest.mark.ranks(1, 3)
    def test_mesh_from_group_1d(self, world: World) -> None:
        """One group makes a 1-D mesh, with or without its ranks and a name."""
        layout = grid(world.size)
        group = dist.group.WORLD
        assert group is not None
        for ranks in (None, layout, layout.tolist()):
            for names in (None, ("all",)):
                mesh = DeviceMesh.from_group(group, world.device.type, ranks, mesh_dim_names=names)
                assert mesh.get_group() is group
                check_mesh(world, mesh, layout, names)
        _assert_like_direct(world, mesh)

    def test_mesh_from_group_subgroup(self, world: World) -> None:
        """The mesh of a subgroup holds global ranks, and only its members need to make it."""
        group = world.new_group([1, 3])
        if world.rank in (1, 3):
            mesh = DeviceMesh.from_group(group, world.device.type)
            check_mesh(world, mesh, torch.tensor([1, 3]), None)

    @pytest.mark.ranks(4, 8)
    def test_mesh_from_group_2d(self, world: World) -> None:
        """Column and row groups make a 2-D mesh, and the mesh and its slices use those groups."""
        layout = grid(2, world.size // 2)
        groups = own_groups(world, layout)
        for ranks in (layout, layout.tolist()):
            mesh = DeviceMesh.from_group(groups, world.device.type, ranks, mesh_dim_names=_PLANE)
            assert mesh.get_all_groups() == groups
            check_mesh(world, mesh, layout, _PLANE)
        for dim, name in enumerate(_PLANE):
            assert mesh[name].get_group() is groups[dim]
            check_mesh(world, mesh[name], through(world, layout, [dim]), (name,))
        _assert_like_direct(world, mesh)

    @pytest.mark.ranks(6)
    def test_mesh_from_group_transposed(self, world: World) -> None:
        """A mesh's ranks need not be in row-major order, or be in a contiguous tensor."""
        layout = grid(2, 3).T
        check_mesh(world, from_groups(world, layout, _PLANE), layout, _PLANE)

    @pytest.mark.ranks(8)
    def test_mesh_from_group_3d(self, world: World) -> None:
        """Three groups make a 3-D mesh, which can be sliced by one name or two."""
        layout = grid(2, 2, 2)
        mesh = from_groups(world, layout, _CUBE)
        check_mesh(world, mesh, layout, _CUBE)
        for dims in ([1], [0, 2], [1, 2]):
            names = tuple(_CUBE[dim] for dim in dims)
            check_mesh(world, mesh[names], through(world, layout, dims), names)
        _assert_like_direct(world, mesh)

    @pytest.mark.ranks(8)
    def test_mesh_from_group_plane(self, world: World) -> None:
        """Two groups of a 3-D mesh, with this rank's plane of it, make a 2-D mesh."""
        layout = grid(2, 2, 2)
        cube = from_groups(world, layout, _CUBE)
        for dims in ([0, 1], [0, 2], [1, 2]):
            groups = [cube.get_group(dim) for dim in dims]
            plane = through(world, layout, dims)
            mesh = DeviceMesh.from_group(groups, world.device.type, plane, mesh_dim_names=_PLANE)
            assert mesh.get_all_groups() == groups
            check_mesh(world, mesh, plane, _PLANE)

    def test_mesh_from_group_invalid_arguments(self, world: World) -> None:
        """Missing arguments, and ranks or dimensions that do not fit the groups, are refused."""
        layout = grid(2, 2)
        groups = own_groups(world, layout)
        other_row = layout[1 - coordinate(world, layout)[0]]
        cases: list[tuple[Any, Any, Any, str]] = [
            (groups[1], other_row, None, "Invalid mesh"),
            (groups[1], other_row.tolist(), None, "Invalid mesh"),
            (dist.group.WORLD, layout, None, "Invalid mesh"),
            (groups, layout.flatten(), _PLANE, "ndim"),
            (groups[:1], layout, _PLANE, "ndim"),
            ([], layout, _PLANE, "at least one"),
            (groups, None, _PLANE, "Must pass mesh "),
            (groups, layout, None, "mesh_dim_names"),
        ]
        for given, ranks, names, words in cases:
            with pytest.raises(ValueError, match=words):
                DeviceMesh.from_group(given, world.device.type, ranks, mesh_dim_names=names)

    def test_mesh_from_group_wrong_order_refused(self, world: World) -> None:
        """`from_group` refuses groups in the wrong order, which would reach the wrong ranks."""
        layout = grid(2, 2)
        swapped = own_groups(world, layout)[::-1]
        with pytest.raises((ValueError, RuntimeError, AssertionError)):
            DeviceMesh.from_group(swapped, world.device.type, layout, mesh_dim_names=_PLANE)
