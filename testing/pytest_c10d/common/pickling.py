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
    """The error of a new interpreter that cannot load the backend's description."""


def dumps(world: World, more: object = None) -> bytes:
    """Pickles a world together with the value `more`. Skips the test if they cannot be pickled."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {MappingProxyType: lambda mapping: (dict, (dict(mapping),))}
    try:
        # The backend goes first, since its setup may be what makes torch know the world's device.
        pickler.dump(world.backend)
        pickler.dump((world, more))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        pytest.skip(f"{NOT_IMPORTABLE}: {error}")
    return stream.getvalue()


def loads(data: bytes) -> tuple[World, Any]:
    """Returns the world and the value that `dumps` has pickled.

    It also runs the backend's setup hook, and selects the world's device.
    """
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
