"""Sends a test's world to a new interpreter."""

import io
import pickle
from types import MappingProxyType
from typing import Any

import pytest

from .. import World
from .devices import select_device

NOT_IMPORTABLE = "needs a Backend whose hooks a new process can import"


class NotImportable(Exception):
    """The new interpreter cannot load the backend's description."""


def dumps(world: World, more: object = None) -> bytes:
    """Skips the test if that cannot be done."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {MappingProxyType: lambda mapping: (dict, (dict(mapping),))}
    try:
        # The backend first, since its setup may be what makes the world's device known to torch.
        pickler.dump(world.backend)
        pickler.dump((world, more))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        pytest.skip(f"{NOT_IMPORTABLE}: {error}")
    return stream.getvalue()


def loads(data: bytes) -> tuple[World, Any]:
    """Also sets the backend up, and selects the world's device."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    try:
        backend = unpickler.load()
    except (ImportError, AttributeError) as error:
        raise NotImportable(error) from error
    if backend.setup:
        backend.setup()
    world, more = unpickler.load()
    select_device(world)
    return world, more
