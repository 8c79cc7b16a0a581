"""Finds the state that no optimizer has: buffers, frozen weights, and copies such as an EMA."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import patches, training_api
from .models import Identity, modules_in


class Others:
    """A finder of the tensors that no optimizer steps, which names them alike in every run.

    It knows the modules that were made after it, and the models that are stepped.
    """

    def __init__(self) -> None:
        self._made = WeakIdKeyDictionary()
        self._prefixes = WeakIdKeyDictionary()
        self._trained = WeakIdKeyDictionary()
        """The names of the parameters that an optimizer has stepped, by model."""
        self._counts = collections.Counter[str]()
        self._held: list[Any] = []
        """The models of the last step, held because the program may drop them before it ends."""
        patches.watch_module_making(lambda module: self._made.setdefault(module))

    def find(self, stepped: Sequence[Identity]) -> None:
        """Finds and holds the live models, just before the parameters in `stepped` are stepped."""
        for one in stepped:
            if one.root and (root := one.root()) is not None:
                self._made.setdefault(root)
                self._trained.setdefault(root, set()).update(one.names)
                if not one.model:
                    self._prefixes.setdefault(root, "")
        self.let_go()
        modules = list(self._made)
        inner = {id(child) for one in modules for child in training_api.children(one).values()}
        roots = (training_api.unwrapped(one) for one in modules if id(one) not in inner)
        self._held = list({id(root): root for root in roots}.values())

    def let_go(self) -> None:
        """Drops the references to the models, so that they can be freed."""
        self._held = []

    def tensors(self) -> dict[str, Any]:
        """Returns the held models' tensors that no optimizer has stepped, by name."""
        return {
            self._prefix(root) + name: tensor
            for root in self._held
            for name, tensor in _state_of(root)
            if name not in self._trained.get(root, ())
        }

    def _prefix(self, root: Any) -> str:
        if root not in self._prefixes:
            kind = type(root).__name__.removeprefix("FSDP")
            self._counts[kind] += 1
            self._prefixes[root] = f"{kind}#{self._counts[kind]}."
        return self._prefixes[root]  # type: ignore[no-any-return]


def _state_of(root: Any) -> Iterator[tuple[str, Any]]:
    """Yields the names and tensors of a model's state dict.

    `state_dict` itself is not called, since it may make collective calls.
    """
    for path, module in modules_in(root):
        own = training_api.own_parameters(module) | training_api.saved_buffers(module)
        yield from ((path + name, one) for name, one in own.items() if training_api.is_held(one))
