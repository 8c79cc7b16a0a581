"""Any change to a value that a hook reads is seen, and nothing else is taken for one."""

import array
import collections
import io
import itertools
import logging
import queue
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pytest_c10d.session_state.imprints import Imprint


class Plain:
    def __init__(self):
        self.total = 0.0


class Slotted:
    __slots__ = ("total",)


CHANGES = {
    "list": (list, lambda it: it.append(1)),
    "nested": (lambda: [{"a": [0.0]}], lambda it: it[0]["a"].__setitem__(0, 0.5)),
    "key": (lambda: {"a": 1}, lambda it: it.update(b=it.pop("a"))),
    "set": (set, lambda it: it.add("a")),
    "Counter": (collections.Counter, lambda it: it.update("a")),
    "deque": (collections.deque, lambda it: it.append(None)),
    "Queue": (queue.Queue, lambda it: it.put(1)),
    "SimpleQueue": (queue.SimpleQueue, lambda it: it.put(1)),
    "Event": (threading.Event, threading.Event.set),
    "object": (Plain, lambda it: setattr(it, "total", 0.5)),
    "slots": (Slotted, lambda it: setattr(it, "total", 0.5)),
    "namespace": (SimpleNamespace, lambda it: setattr(it, "total", 0)),
    "bytearray": (lambda: bytearray(1), lambda it: it.__setitem__(0, 1)),
    "array": (lambda: array.array("d"), lambda it: it.append(1)),
    "ndarray": (lambda: np.zeros(2), lambda it: it.fill(1)),
    "tensor": (lambda: torch.zeros(2), lambda it: it.data.add_(1)),
    "StringIO": (io.StringIO, lambda it: it.write("a")),
    "BytesIO": (io.BytesIO, lambda it: it.write(b"a")),
    "count": (itertools.count, next),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    make, change = CHANGES[name]
    value = make()
    before = Imprint(value)
    assert Imprint(value) == before
    change(value)
    assert Imprint(value) != before


@pytest.mark.parametrize(
    ("value", "use"),
    [
        ([], lambda it: it.append(1) or it.pop()),
        ({"worst": 0.5}, lambda it: it.update(worst=it["worst"] + 0)),
        (Plain(), vars),
        ([Path("a")], lambda it: (str(it[0]), hash(it[0]))),
        ([logging.getLogger("some")], lambda it: it[0].isEnabledFor(5)),
        ([float("nan")], repr),
    ],
)
def test_a_use_is_no_change(value, use):
    before = Imprint(value)
    use(value)
    assert Imprint(value) == before
