"""Sends a test's world to a new interpreter."""

import io
import pickle
from types import MappingProxyType

import pytest

NOT_IMPORTABLE = "needs a Backend whose hooks a new process can import"


def dumps(value: object) -> bytes:
    """Skips the test if that cannot be done."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {MappingProxyType: lambda mapping: (dict, (dict(mapping),))}
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        pytest.skip(f"{NOT_IMPORTABLE}: {error}")
    return stream.getvalue()
