import pytest
import recipe
import sharded
import torch
import trainers
from torch.testing import assert_close

import pytest_c10d


@pytest_c10d.shared_fixture(scope="session")
def reference():
    return recipe.train_alone()


def test_script(run_ranks, reference, tmp_path):
    ranks = run_ranks.script(2, "train_ddp.py", tmp_path / "weights.pt")
    assert "step 5: loss" in ranks[1].stdout
    assert_close(torch.load(tmp_path / "weights.pt"), reference)


@pytest.mark.ranks(2, torchrun_env=True, init=False)
def test_accelerate(reference):
    assert_close(trainers.with_accelerate().state_dict(), reference)
    assert torch.distributed.get_world_size() == 2


@pytest.mark.ranks(4, nodes=2, init=False)
def test_fabric(reference):
    assert_close(trainers.with_fabric(devices=2, nodes=2).state_dict(), reference)
    assert torch.distributed.get_world_size() == 4


def test_saved_on_4_and_loaded_on_2(run_ranks, reference, tmp_path):
    run_ranks(4, lambda world: sharded.train(tmp_path, until=3))
    taken = []
    ranks = run_ranks(2, lambda world: (sharded.train(tmp_path, before_step=taken.append), taken))
    for weights, steps in ranks:
        assert steps == [3, 4, 5]
        assert_close(weights, reference)


def test_resumes_after_losing_a_rank(run_ranks, reference, tmp_path):
    def job(world):
        def lose_rank_1(step):
            # Not before the other has finished saving.
            torch.distributed.barrier()
            if (world.rank, step) == (1, 4):
                world.die()

        with pytest.raises(RuntimeError):
            sharded.train(tmp_path, before_step=lose_rank_1)

    run_ranks(2, job)
    assert sharded.steps_saved(tmp_path) == 4
    for weights in run_ranks(2, lambda world: sharded.train(tmp_path)):
        assert_close(weights, reference)
