"""Tests of torch's functional collectives, and of `torch.distributed.nn.functional`."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from ... import World
from ...backends import capabilities
from .. import compat
from ..compare import assert_values
from .kit.party import Party, subgroups


class _Case(NamedTuple):
    """One functional collective, and what it must give."""

    needs: tuple[str, ...]
    run: Callable[[ModuleType, Tensor, Party], Tensor]
    """Makes the call, given torch's module and this rank's input, which has a row for each rank."""
    meaning: Callable[[Tensor, int], Tensor]
    """Computes a rank's output, given all the ranks' inputs in one tensor."""


def _root(party: Party) -> int:
    return party.members[-1]


def _on_root(value: Tensor, is_root: bool) -> Tensor:
    """Returns the value on the root, and zeros on the other ranks."""
    return value * is_root


def _named(name: str, *arguments: object) -> Callable[[ModuleType, Tensor, Party], Tensor]:
    """Returns a `_Case.run` that calls the module's function of this name."""
    return lambda module, x, party: compat.function(name, module)(x, *arguments, party.group)


def _coalesced(name: str, *arguments: object) -> Callable[[ModuleType, Tensor, Party], Tensor]:
    """Returns a `_Case.run` for a coalesced function.

    That run passes the input as two tensors of different widths, and joins the results.
    """

    def run(module: ModuleType, x: Tensor, party: Party) -> Tensor:
        parts = [part.contiguous() for part in x.tensor_split(2, dim=1)]
        return torch.cat(compat.function(name, module)(parts, *arguments, party.group), dim=1)

    return run


def _all_to_the_last(module: ModuleType, x: Tensor, party: Party) -> Tensor:
    """Runs an uneven `all_to_all_single` in which each rank keeps only its first row.

    The other rows go to the last rank.
    """
    last = party.size - 1
    splits = [
        [(to == rank) + (to == last) * last for to in range(party.size)]
        for rank in range(party.size)
    ]
    received = [row[party.rank] for row in splits]
    return module.all_to_all_single(x, received, splits[party.rank], party.group)  # type: ignore[no-any-return]


def _on_the_last(xs: Tensor, rank: int) -> Tensor:
    """Returns the output that `_all_to_the_last` must give on a rank."""
    return torch.cat([*xs[:-1, 1:], xs[-1]]) if rank == len(xs) - 1 else xs[rank, :1]


_GATHERS = "all_gather_single"
_SCATTERS = "reduce_scatter_single"
_FUNCTIONAL = {
    "all_reduce": _Case(("all_reduce",), _named("all_reduce", "sum"), lambda xs, _: xs.sum(0)),
    "broadcast": _Case(("broadcast",), _named("broadcast", 1), lambda xs, _: xs[1]),
    _GATHERS: _Case((_GATHERS,), _named(_GATHERS, 0), lambda xs, _: xs.flatten(0, 1)),
    _SCATTERS: _Case((_SCATTERS,), _named(_SCATTERS, "sum", 0), lambda xs, r: xs.sum(0)[r][None]),
    "all_to_all_single": _Case(
        ("all_to_all_single",), _named("all_to_all_single", None, None), lambda xs, r: xs[:, r]
    ),
}
_FUNCTIONAL |= {
    f"{name}_coalesced": _FUNCTIONAL[name]._replace(run=_coalesced(f"{name}_coalesced", *arguments))
    for name, arguments in {_GATHERS: [], _SCATTERS: ["sum", [0, 0]]}.items()
}
_FUNCTIONAL |= {
    "all_reduce_coalesced": _FUNCTIONAL["all_reduce"]._replace(
        needs=("all_reduce_coalesced",), run=_coalesced("all_reduce_coalesced", "sum")
    ),
}
_WITH_OTHER_ARGUMENTS = {
    "all_reduce-MAX": _Case(
        ("all_reduce", "MAX"), _named("all_reduce", "max"), lambda xs, _: xs.amax(0)
    ),
    f"{_SCATTERS}-MAX": _Case(
        (_SCATTERS, "MAX"), _named(_SCATTERS, "max", 0), lambda xs, r: xs.amax(0)[r][None]
    ),
    f"{_GATHERS}-dim": _Case((_GATHERS,), _named(_GATHERS, 1), lambda xs, _: torch.cat([*xs], 1)),
    "all_to_all_single-uneven": _Case(
        ("all_to_all_single", "uneven"), _all_to_the_last, _on_the_last
    ),
}
_FUNCTIONAL_AUTOGRAD = {
    _GATHERS: _FUNCTIONAL[_GATHERS]._replace(
        needs=(_GATHERS, _SCATTERS), run=_named(f"{_GATHERS}_autograd", 0)
    ),
    _SCATTERS: _FUNCTIONAL[_SCATTERS]._replace(
        needs=(_GATHERS, _SCATTERS), run=_named(f"{_SCATTERS}_autograd", "sum", 0)
    ),
    "all_to_all_single": _FUNCTIONAL["all_to_all_single"]._replace(
        run=_named("all_to_all_single_autograd", None, None)
    ),
}
_NN = {
    "all_reduce": _Case(
        ("all_reduce",), lambda nn, x, p: nn.all_reduce(x, group=p.group), lambda xs, _: xs.sum(0)
    ),
    "broadcast": _Case(
        ("broadcast", "reduce"),
        lambda nn, x, p: nn.broadcast(x, _root(p), p.group),
        lambda xs, _: xs[-1],
    ),
    "reduce": _Case(
        ("broadcast", "reduce"),
        lambda nn, x, p: _on_root(nn.reduce(x, _root(p), group=p.group), p.rank == p.size - 1),
        lambda xs, r: _on_root(xs.sum(0), r == len(xs) - 1),
    ),
    "gather": _Case(
        ("gather", "scatter"),
        lambda nn, x, p: torch.stack(nn.gather(x, _root(p), p.group)),
        lambda xs, r: _on_root(xs, r == len(xs) - 1),
    ),
    "scatter": _Case(
        ("gather", "scatter"),
        lambda nn, x, p: nn.scatter(x.unbind(), _root(p), p.group),
        lambda xs, r: xs[-1, r],
    ),
    "all_gather": _Case(
        ("all_gather", "all_to_all", "reduce_scatter"),
        lambda nn, x, p: torch.stack(nn.all_gather(x, p.group)),
        lambda xs, _: xs,
    ),
    "reduce_scatter": _Case(
        ("reduce_scatter", "all_gather"),
        lambda nn, x, p: nn.reduce_scatter(torch.empty_like(x[0]), x.unbind(), group=p.group),
        lambda xs, r: xs.sum(0)[r],
    ),
    "all_to_all": _Case(
        ("all_to_all",),
        lambda nn, x, p: torch.stack(nn.all_to_all([*map(torch.empty_like, x)], [*x], p.group)),
        lambda xs, r: xs[:, r],
    ),
    "all_to_all_single": _Case(
        ("all_to_all_single",),
        lambda nn, x, p: nn.all_to_all_single(torch.empty_like(x), x, group=p.group),
        lambda xs, r: xs[:, r],
    ),
}


def _each(cases: dict[str, _Case], *needs: str) -> pytest.MarkDecorator:
    """Returns a mark that parametrizes `function`, and skips the cases that the backend lacks."""
    return pytest.mark.parametrize(
        "function",
        [
            pytest.param(name, marks=pytest.mark.c10d_needs("float32", *case.needs, *needs))
            for name, case in cases.items()
        ],
    )


# The first of these tests imports much of torch, on every rank at once.
_three_ranks = pytest.mark.ranks(3, isolation="none", timeout=120)


class FunctionalTests:
    """Tests of collectives that return their result, take part in autograd, or are traced."""

    @_three_ranks
    @pytest.mark.c10d_needs("functional", "float32")
    @pytest.mark.parametrize("function", _FUNCTIONAL | _WITH_OTHER_ARGUMENTS)
    def test_functional(self, world: World, function: str) -> None:
        """A functional collective returns the result and keeps its input, in subgroups too.

        It reaches other methods of the backend than its twin, the plain collective, does. If the
        backend lacks that twin, the functional collective is right or is refused.
        """
        import torch.distributed._functional_collectives as functional

        case = (_FUNCTIONAL | _WITH_OTHER_ARGUMENTS)[function]
        backend = world.backend
        everyone = Party(world, group=dist.group.WORLD, name="first try")
        # A backend that lacks the twin, at all or in float32, may still have the functional call.
        of_the_twin = {"+".join(sorted([case.needs[0], *more])) for more in ([], ["float32"])}
        rest = set(backend.unsupported) - of_the_twin
        if entry := capabilities.lacking(rest, ["functional", "float32", *case.needs]):
            everyone.end_unsupported(entry)
        if not backend.supports("float32", *case.needs):
            x = torch.zeros(world.size, 5, device=world.device)
            if everyone.refusal(lambda: case.run(functional, x, everyone) * 1):
                everyone.end_unsupported(f"functional {function}")
        for party in _world_and_subgroup(world):
            _check(party, f"functional {function}", functional, case, False)

    @_three_ranks
    @_each(_FUNCTIONAL_AUTOGRAD, "functional")
    def test_functional_autograd(self, world: World, function: str) -> None:
        """A collective's `_autograd` form gives the gradients that a single process computes."""
        import torch.distributed._functional_collectives as functional

        for party in _world_and_subgroup(world):
            _check(party, f"{function}_autograd", functional, _FUNCTIONAL_AUTOGRAD[function], True)

    @_three_ranks
    @_each(_NN)
    def test_nn_functional(self, world: World, function: str) -> None:
        """The collectives of `nn.functional` give the gradients that a single process computes."""
        import torch.distributed.nn.functional as nn

        party = Party(world, group=dist.group.WORLD)
        _check(party, f"nn.functional.{function}", nn, _NN[function], True)

    # torch's gather and scatter share the mistake about the root's rank that broadcast shows here.
    @_three_ranks
    @_each({name: case for name, case in _NN.items() if name not in ("gather", "scatter")})
    @pytest.mark.c10d_needs("subgroups")
    def test_nn_functional_in_subgroup(self, world: World, function: str) -> None:
        """The collectives of `nn.functional` give the right gradients in a group without rank 0.

        The root is named by its global rank.
        """
        import torch.distributed.nn.functional as nn

        for party in subgroups(world, (1, 2)):
            _check(party, f"nn.functional.{function}", nn, _NN[function], True)

    @pytest.mark.ranks(timeout=120)
    @pytest.mark.c10d_needs("functional", "all_reduce", "float32")
    def test_all_reduce_traced(self, world: World) -> None:
        """A collective gives its eager result under torch.compile and torch.export."""
        inputs = _whole_numbers((world.size, 7), seed=0)
        mine = inputs[world.rank].to(world.device)
        wanted = (2 * inputs).sum(0) + 1
        with warnings.catch_warnings():
            # The tracers use torch's own deprecated functions.
            warnings.simplefilter("ignore")
            compiled = torch.compile(_Reducing(), backend="aot_eager", fullgraph=True)
            assert_values(compiled(mine), wanted, "compiled all_reduce")
            exported = torch.export.export(_Reducing(), (mine,)).module()
            assert_values(exported(mine), wanted, "exported all_reduce")

    @pytest.mark.ranks(timeout=120)
    @pytest.mark.c10d_needs("functional", "float32")
    def test_functional_compiled(self, world: World) -> None:
        """Each functional collective gives its eager result in a graph of torch.compile."""
        import torch.distributed._functional_collectives as functional

        party = Party(world, group=dist.group.WORLD)
        backend = world.backend
        cases = {
            n: case
            for n, case in _FUNCTIONAL.items()
            if backend.supports("functional", *case.needs)
        }
        if not cases:
            party.end_unsupported("functional collective")

        def run_all(x: Tensor) -> list[Tensor]:
            return [case.run(functional, 2 * x, party) + 1 for case in cases.values()]

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compiled = torch.compile(run_all, backend="aot_eager", fullgraph=True)
            for seed in range(2):
                inputs = _whole_numbers((party.size, party.size, 5), seed)
                outputs = compiled(inputs[party.rank].to(world.device, copy=True))
                for (name, case), output in zip(cases.items(), outputs, strict=True):
                    wanted = case.meaning(2 * inputs, party.rank) + 1
                    rtol = backend.tolerance("float32")
                    assert_values(output, wanted, f"compiled {name}", rtol=rtol)


class _Reducing(torch.nn.Module):
    """A module with a collective in its forward pass."""

    def forward(self, x: Tensor) -> Tensor:
        doubled = 2 * x
        dist.all_reduce(doubled)
        return doubled + 1


def _world_and_subgroup(world: World) -> list[Party]:
    smaller = subgroups(world, (1, 2)) if world.backend.supports("subgroups") else []
    return [Party(world, group=dist.group.WORLD), *smaller]


def _whole_numbers(shape: tuple[int, ...], seed: int) -> Tensor:
    """Returns floats that are whole numbers, and so add up exactly in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-999, 999, shape, generator=generator).float()


def _check(party: Party, name: str, module: ModuleType, case: _Case, gradients: bool) -> None:
    """Compares a case's output, and its gradient if asked, with what a single process computes.

    The loss of that process is the sum of the ranks' losses.
    """
    __tracebackhide__ = True
    everyone = _whole_numbers((party.size, party.size, 5), seed=0).requires_grad_()
    outputs = [case.meaning(everyone, rank) for rank in range(party.size)]
    weights = [_whole_numbers(out.shape, seed) for seed, out in enumerate(outputs, 1)]
    [wanted] = torch.autograd.grad(outputs, everyone, weights)

    device = party.world.device
    name = f"{name} in group {list(party.members)}"
    rtol = max(party.world.backend.tolerance("float32"), 1e-7)
    mine = everyone[party.rank].detach().to(device, copy=True).requires_grad_(gradients)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        # Multiplying by 1 waits for the result of a functional collective.
        output = case.run(module, mine, party) * 1
        if gradients:
            output.backward(weights[party.rank].to(device))
    assert_values(output, outputs[party.rank], name, rtol=rtol)
    assert_values(mine, everyone[party.rank], f"{name}, input (must not change)")
    if gradients:
        assert mine.grad is not None, f"{name} gave no gradient"
        assert_values(mine.grad * 1, wanted[party.rank], f"{name}, gradient", rtol=rtol)
