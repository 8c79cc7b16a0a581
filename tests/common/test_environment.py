"""What torch.distributed takes from its surroundings."""

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import Backend


@pytest.mark.parametrize(
    ("variable", "fallback", "wanted"), [("3", None, 3), ("0", 5, 0), (None, 5, 5), (None, 0, 0)]
)
def test_local_rank(monkeypatch, variable, fallback, wanted):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if variable:
        monkeypatch.setenv("LOCAL_RANK", variable)
    assert dist.get_node_local_rank(fallback) == wanted


def test_local_rank_that_nothing_gives(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.raises(RuntimeError, match="LOCAL_RANK"):
        dist.get_node_local_rank()


@pytest.fixture
def debug_level_for(monkeypatch):
    def read(word):
        monkeypatch.delenv("TORCH_DISTRIBUTED_DEBUG", raising=False)
        if word:
            monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", word)
        dist.set_debug_level_from_env()
        return dist.get_debug_level().name

    before = dist.get_debug_level()
    yield read
    dist.set_debug_level(before)


def test_debug_level_ignores_case_and_defaults_to_off(debug_level_for):
    words = ("DETAIL", "off", "Info", "dEtAiL", None)
    assert list(map(debug_level_for, words)) == ["DETAIL", "OFF", "INFO", "DETAIL", "OFF"]


@pytest.mark.parametrize("word", ["1", "verbose"])
def test_other_debug_levels_are_refused(debug_level_for, word):
    with pytest.raises(ValueError, match="TORCH_DISTRIBUTED_DEBUG"):
        debug_level_for(word)


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="no variable hides Apple's GPU")
@pytest.mark.ranks(
    2, backend=Backend("default", backend="gloo"), init=False, env={"CUDA_VISIBLE_DEVICES": ""}
)
def test_init_without_a_backend_or_a_gpu(world):
    dist.init_process_group(store=world.store, rank=world.rank, world_size=world.size)
    assert (dist.get_rank(), dist.get_world_size()) == (world.rank, world.size)
    tensor = torch.tensor([world.rank + 3])
    dist.all_reduce(tensor)
    assert tensor.tolist() == [7]
