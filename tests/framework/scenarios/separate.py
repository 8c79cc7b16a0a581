"""What ranks share and what they do not. Each name says how the test must come out."""

import atexit
import bz2
import gc
import gzip
import json
import logging.handlers
import os
import random
import sys
import tempfile
import threading
import uuid
import weakref
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

MODEL, NAME = torch.nn.Linear(3, 3), uuid.uuid4()
NUMPY, PYTHON, SEEDED = np.random.default_rng(), random.Random(), random.Random(1)
DATA = open(__file__, "rb", buffering=0)  # noqa: SIM115
FOLDER = tempfile.TemporaryDirectory()
MEMORY = SharedMemory(create=True, size=16)
atexit.register(MEMORY.unlink)
LOG = logging.handlers.MemoryHandler(9, target=logging.FileHandler("logged"))
SIZES = {letter: ord(letter) for letter in "abcdefghijkl"}
DRAWN = {
    "weights": MODEL.weight.tolist,
    "hash": lambda: hash("text"),
    "default_rng": NUMPY.random,
    "Random": PYTHON.random,
    "new_rng": lambda: np.random.default_rng().random(),
}
LEFT_OPEN = []
two_ranks = pytest.mark.ranks(2)


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@two_ranks
def test_passes_with_values_that_differ(world):
    values = {name: of_all_ranks(draw()) for name, draw in DRAWN.items()}
    if world.rank == 0:
        Path("drawn.json").write_text(json.dumps(values))
    values |= {"uuid": of_all_ranks(NAME), "address": of_all_ranks(id(MODEL))}
    assert [name for name, (first, second) in values.items() if first == second] == []


@two_ranks
def test_passes_with_a_seeded_generator_that_agrees():
    assert of_all_ranks(SEEDED.random()) == [random.Random(1).random()] * 2


@pytest.mark.ranks(4)
def test_passes_with_a_hash_seed_for_each_rank():
    assert len(set(of_all_ranks(hash("text")))) == 4
    assert len(set(of_all_ranks(PYTHON.random()))) == 4


@pytest.mark.ranks(3)
def test_fails_in_the_order_of_a_set_in_a_subgroup(world):
    group = dist.new_group([1, 2])
    for name in set(SIZES) if world.rank else ():
        dist.all_reduce(torch.ones(SIZES[name]), group=group)


@two_ranks
@pytest.mark.parametrize("again", range(2))
def test_passes_with_shared_memory_of_its_own(again):
    SharedMemory(MEMORY.name).close()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("again", range(2))
def test_passes_with_a_position_and_a_folder_of_its_own(again):
    assert of_all_ranks(DATA.read(20)) == [Path(__file__).read_bytes()[:20]] * 4
    assert os.path.isdir(FOLDER.name)


@two_ranks
@pytest.mark.parametrize("again", range(2))
def test_passes_with_the_generator_of_an_installed_package(again):
    from sympy.core.random import random

    assert len(set(of_all_ranks(random()))) == 2


@two_ranks
def test_fails_in_the_order_of_a_set():
    for name in set(SIZES):
        dist.all_reduce(torch.ones(SIZES[name]))


@two_ranks
@pytest.mark.parametrize("value", [*set("abc"), torch.randn(2), {"nested": np.random.rand()}])
def test_passes_with_equal_parameters(value):
    assert len(set(of_all_ranks(repr(value)))) == 1


@two_ranks
@pytest.mark.parametrize("locked", [(threading.Lock(), random.random())])
def test_fails_for_a_parameter_that_cannot_be_sent(locked):
    pass


@pytest.mark.ranks(1)
def test_passes_and_leaves_its_writing_to_the_end():
    LOG.handle(logging.makeLogRecord({"msg": "kept", "levelno": 0}))
    LEFT_OPEN.extend([open("plain", "w"), gzip.open("packed", "wt")])  # noqa: SIM115
    for file in LEFT_OPEN:
        file.write("kept")
    inner = bz2.BZ2File("packed twice", "w")
    # The collector now lists the two files in different generations.
    gc.collect()
    LEFT_OPEN.append(gzip.GzipFile(fileobj=inner, mode="w"))
    LEFT_OPEN[-1].write(b"kept")
    weakref.finalize(sys, Path("finalized").write_text, "kept")


def weights(_):
    return torch.nn.Linear(2, 2).weight.tolist()


@pytest.fixture(scope="module")
def of_a_fixture(run_ranks):
    return run_ranks(1, weights)


@pytest.mark.parametrize("again", range(2))
def test_passes_with_other_seeds_for_each_launch(run_ranks, of_a_fixture, again):
    first, second = run_ranks(1, weights), run_ranks(1, weights)
    Path(f"launched{again}.json").write_text(json.dumps([of_a_fixture, first, second]))
    assert of_a_fixture != first != second
