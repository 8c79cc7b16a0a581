"""Finds the names of an optimizer's parameters, and which ranks have replicas of them."""

import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import training_api
from ..._compat.training_api import FlatPart

_MOST_PARTS = 10**6


class Identity(NamedTuple):
    """A description of one parameter: its model, its names, and how it is shared among ranks."""

    model: int
    """The number of the model. Models are numbered in the order this process first trains them."""
    names: tuple[str, ...]
    """The parameter's names. A tied parameter has several."""
    position: int
    """The parameter's index among those of its pipeline stage, or else of its model."""
    stage: int | None = None
    root: "weakref.ref[Any] | None" = None
    ddp: "weakref.ref[Any] | None" = None
    ddp_ranks: tuple[int, ...] = ()
    is_under_ddp: bool = False
    """Whether the parameter is inside a DDP wrapper, even one that was told to ignore it."""
    data_dims: int = 0
    """How many of the first dimensions of the parameter's mesh are FSDP's."""
    parts: "tuple[tuple[Identity, FlatPart], ...]" = ()
    """For a flat parameter of FSDP1, the model's parameters of which it holds a stretch."""

    @property
    def replicated_on(self) -> tuple[int, ...]:
        """Returns the ranks on which a DDP wrapper that still exists keeps the parameter equal."""
        return self.ddp_ranks if self.ddp and self.ddp() is not None else ()


class Models:
    """A cache of the identities of each optimizer's parameters.

    The models are found by searching the heap once for each optimizer, since a hook on modules
    would slow every call of a module.
    """

    def __init__(self) -> None:
        # Nothing here refers to a tensor, since torch cannot swap one that has a weak reference.
        self._known = WeakIdKeyDictionary()
        self._numbers = WeakIdKeyDictionary()
        self._count = itertools.count()

    def forget(self) -> None:
        self._known.clear()

    def identify(
        self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
    ) -> list[Identity]:
        """Returns the identity of each of an optimizer's parameters, in the order given."""
        ids = list(map(id, parameters))
        if self._known.get(optimizer, (None,))[0] != ids:
            found = self._search(ids)
            if len(found) < len(set(ids)) and gc.get_freeze_count():
                # A model that was made while the tests were collected is frozen, and so hidden
                # from the search.
                gc.unfreeze()
                found = self._search(ids)
            loose = (
                Identity(self._number(optimizer), (f"parameter {at}",), at)
                for at in itertools.count()
            )
            self._known[optimizer] = ids, [found.get(one) or next(loose) for one in ids]
        return self._known[optimizer][1]  # type: ignore[no-any-return]

    def _number(self, owner: object) -> int:
        if owner not in self._numbers:
            self._numbers[owner] = next(self._count)
        return self._numbers[owner]  # type: ignore[no-any-return]

    def _search(self, ids: Sequence[int]) -> dict[int, Identity]:
        """Finds the live models that have the parameters with these ids, and returns identities."""
        live = training_api.live_objects()
        sharded = training_api.sharded_by_unsharded(live["fsdp"])
        models = [(root, _names_in(root, sharded)) for root in _roots(live["module"])]
        # The largest model comes first. If a pipeline stage is a part of that model, the model has
        # the names that a single process would use.
        models.sort(key=lambda pair: (-len(pair[1]), isinstance(pair[0], torch.nn.ParameterList)))
        models = [(root, names) for root, names in models if not names.keys().isdisjoint(ids)]
        found: dict[int, Identity] = {}
        for one in ids:
            if owner := next((model for model in models if one in model[1]), None):
                position, names = owner[1][one]
                root = weakref.ref(owner[0])
                found[one] = Identity(self._number(owner[0]), tuple(names), position, root=root)
        for stage in live["stage"]:
            for one, (position, _) in _names_in(stage.submod, sharded).items():
                if one in found:
                    found[one] = found[one]._replace(stage=stage.stage_index, position=position)
        for ddp in live["ddp"]:
            for one in found.keys() & _names_in(ddp, sharded):
                found[one] = found[one]._replace(is_under_ddp=True)
            parameters, ranks = training_api.kept_equal_by(ddp)
            for one in found.keys() & map(id, parameters):
                found[one] = found[one]._replace(ddp=weakref.ref(ddp), ddp_ranks=ranks)
        for one, dims in training_api.data_dims_of(live["fsdp"]).items():
            if one in found:
                found[one] = found[one]._replace(data_dims=dims)
        for one, parts in training_api.flat_parts(live["fsdp1"]).items():
            if one in found:
                found[one] = _with_parts(found[one], parts)
        return found


def _with_parts(flat: Identity, parts: Sequence[FlatPart]) -> Identity:
    """Returns a flat parameter's identity with its parts, named as they would be without FSDP1."""
    assert flat.root is not None
    paths = {id(module): path for path, module in modules_in(flat.root())}
    named = []
    for number, part in enumerate(parts):
        names = tuple(paths[id(module)] + name for module, name in part.owners)
        position = flat.position * _MOST_PARTS + number
        identity = flat._replace(names=names, position=position, data_dims=1)
        named.append((identity, part._replace(owners=())))
    return flat._replace(parts=tuple(named))


def batch_norms_in(root: torch.nn.Module) -> Iterator[str]:
    """Yields a description of each module whose results depend on how the batch is divided."""
    for path, module in modules_in(root):
        is_alone = isinstance(module, _BatchNorm) and not isinstance(module, torch.nn.SyncBatchNorm)
        if is_alone and (module.training or not module.track_running_stats):
            yield f"{_named(path, module)} normalises by the statistics of its own rank's batch"


def dropouts_in(root: torch.nn.Module) -> Iterator[str]:
    """Yields a description of each module in train mode whose attributes show it uses dropout."""
    for path, module in modules_in(root):
        kind = type(module).__name__
        if module.training and _drops(module, kind):
            purpose = "" if "Dropout" in kind else " for dropout"
            yield f"{_named(path, module)} draws random numbers{purpose}"


def switched_off_in(root: torch.nn.Module) -> str:
    """Names the first dropout or batch norm module in eval mode, or returns "" if there is none."""
    for path, module in modules_in(root):
        is_changed = isinstance(module, _BatchNorm) or _drops(module, type(module).__name__)
        if is_changed and not module.training:
            return _named(path, module)
    return ""


def _named(path: str, module: torch.nn.Module) -> str:
    return f"module {path.removesuffix('.') or 'at the root'}, a {type(module).__name__},"


def _drops(module: torch.nn.Module, kind: str) -> bool:
    """Tells whether a module has a dropout rate above zero.

    Attention and recurrent layers keep their rate in an attribute, and call the dropout function.
    """
    is_a_dropout = "Dropout" in kind or kind in ("DropPath", "StochasticDepth")
    return any(
        type(rate) in (float, int) and 0 < rate <= 1
        for name, rate in vars(module).items()
        if "dropout" in name or (is_a_dropout and name in ("p", "drop_prob"))
    )


def _roots(modules: Sequence[Any]) -> list[Any]:
    """Returns the modules that are neither wrappers nor children of another module."""
    real = [one for one in modules if training_api.unwrapped(one) is one]
    below = (child for one in real for child in training_api.children(one).values())
    inner = {id(training_api.unwrapped(child)) for child in below}
    return [one for one in real if id(one) not in inner]


def modules_in(
    module: Any, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields a module and each module below it, without wrappers, with the prefix of its names."""
    module = training_api.unwrapped(module)
    if id(module) not in above:
        yield path, module
        for name, child in training_api.children(module).items():
            yield from modules_in(child, f"{path}{name}.", (*above, id(module)))


def _names_in(root: torch.nn.Module, sharded: dict[int, Any]) -> dict[int, tuple[int, list[str]]]:
    """Returns the position and the names of each parameter of a model, by the parameter's id."""
    names: dict[int, tuple[int, list[str]]] = {}
    for path, module in modules_in(root):
        for name, parameter in training_api.own_parameters(module).items():
            key = id(sharded.get(id(parameter), parameter))
            names.setdefault(key, (len(names), []))[1].append(path + name)
    return names
