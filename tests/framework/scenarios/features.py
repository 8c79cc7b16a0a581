"""Every test here passes, under any launcher and isolation."""

import gc
import logging
import os
import random
import sys
import unittest
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pytest_c10d import MultiProcessTestCase, requires_gloo

pytestmark = pytest.mark.ranks(2)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.fixture(scope="session")
def session_value():
    return lambda: "cannot be pickled"


@pytest.fixture(scope="module")
def module_value():
    return dist.get_rank()


@pytest.fixture(params=["a", "b"])
def letter(request):
    return request.param


@pytest.mark.ranks(1, 3)
def test_world(world, request):
    assert request.node.name == f"test_world[gloo-{world.size}]"
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    assert (world.device, world.backend.name) == (torch.device("cpu"), "gloo")
    assert isinstance(world.store, dist.FileStore) or os.environ.get("EXPECT_TORCHRUN")
    assert "RANK" not in os.environ


def test_fixtures(world, session_value, module_value, letter):
    assert (session_value(), module_value) == ("cannot be pickled", world.rank)
    assert gathered(letter) == [letter, letter]


@pytest.mark.parametrize("again", range(2))
def test_folders_and_store_are_the_tests_own(world, tmp_path, again):
    assert len(set(gathered(tmp_path))) == 2
    assert world.store.add(f"visits of {world.rank}", 1) == 1
    (world.shared_dir / f"from {world.rank}").touch(exist_ok=False)
    dist.barrier()
    assert sorted(os.listdir(world.shared_dir)) == ["from 0", "from 1"]


@pytest.mark.parametrize("text", ["a b", "#1", "é", "a::b", "[x]"])
def test_odd_ids(text):
    assert gathered(text) == [text, text]


@pytest.mark.parametrize("pair", {(name,) for name in "abcdef"})
def test_a_set_of_parameters_is_ordered_alike(pair):
    assert gathered(pair) == [pair, pair]


@pytest.mark.parametrize("drawn", [(random.random(), torch.rand(1).item())])
def test_parameters_drawn_at_import_are_alike(drawn):
    assert gathered(drawn) == [drawn, drawn]


def test_garbage_is_collected():
    assert gc.isenabled()
    gc.collect()
    collections = gc.get_stats()[0]["collections"]
    kept = []
    while gc.get_stats()[0]["collections"] == collections:
        kept.append([])
        assert len(kept) < 10**7


def test_random_numbers_differ_by_rank():
    for draw in (random.random, np.random.rand, lambda: torch.rand(1).item()):
        assert len(set(gathered(draw()))) == 2


def test_capture_fixtures(world, capfd, caplog, monkeypatch):
    os.write(1, f"from {world.rank}".encode())
    assert capfd.readouterr().out == f"from {world.rank}"
    logging.getLogger("mine").warning("noted")
    assert caplog.messages == ["noted"]
    monkeypatch.setenv("PATCHED", str(world.rank))
    assert gathered(os.environ["PATCHED"]) == ["0", "1"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_warning_filters():
    with pytest.raises(UserWarning):
        warnings.warn("raised", stacklevel=1)


class OwnWarning(UserWarning):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def test_leaves_traces(world, record_property):
    warnings.warn(OwnWarning("take", "care"), stacklevel=1)
    record_property("answer", 42)
    print(f"out of {world.rank}")
    print(f"err of {world.rank}", file=sys.stderr, end="")


@pytest.mark.ranks(init=False)
def test_own_group(world):
    assert not dist.is_initialized()
    dist.init_process_group("gloo", store=world.store, rank=world.rank, world_size=world.size)
    assert gathered(world.rank) == [0, 1]


def test_destroys_the_group():
    dist.barrier()
    dist.destroy_process_group()
    assert not dist.is_initialized()


@pytest.mark.ranks(env={"FLAVOUR": "mint"})
def test_env():
    assert gathered(os.environ["FLAVOUR"]) == ["mint", "mint"]


@requires_gloo
class TestClass:
    def test_env_does_not_leak(self):
        assert gathered(os.environ.get("FLAVOUR")) == [None, None]


class TestUnittestWithoutBackend(MultiProcessTestCase):
    def setUp(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)

    def tearDown(self):
        dist.barrier()
        dist.destroy_process_group()

    def test_set_up_ran_in_each_rank(self):
        for number in range(2):
            with self.subTest(number=number):
                self.assertEqual(gathered(self.rank + number), [number, 1 + number])


@pytest.mark.ranks(3)
class TestUnittestWithBackend(MultiProcessTestCase, unittest.TestCase):
    backend = "GLOO"

    def test_has_a_group(self):
        self.assertEqual(gathered(self.rank), [0, 1, 2])
