"""One process with pretend GPUs: where tensors are, what they refuse, and torch.cuda's table."""

import copy
import io
import sys
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

# Two ranks, so that the machine has two GPUs.
pytestmark = pytest.mark.ranks(2, pretend_gpus=True, isolation="none", backend="nccl")

SECOND = torch.device("cuda", 1)
WAYS_ONTO_THE_SECOND = {
    "factory": lambda: torch.ones(2, device="cuda:1"),
    "index": lambda: torch.ones(2, device=1),
    "to": lambda: torch.ones(2).to(SECOND, torch.half, non_blocking=True),
    "to a tensor": lambda: torch.ones(2).to(torch.ones(1, device=1)),
    "type_as": lambda: torch.ones(2).type_as(torch.ones(1, device=1)),
    "cuda": lambda: torch.ones(2).cuda(1),
    "array": lambda: torch.as_tensor(numpy.ones(2), device=1),
    "like": lambda: torch.zeros_like(torch.ones(2, device=1)),
    "out": lambda: torch.randn(2, out=torch.empty(2, device=1)),
    "new": lambda: torch.ones(2, device=1).new_zeros(3),
    "view": lambda: torch.ones(4, device=1)[1:].view(3, 1).t(),
    "with a number": lambda: torch.tensor(2.0) * torch.ones(2, device=1),
    "host indices": lambda: torch.ones(4, device=1)[torch.tensor([0, 1])],
    "several results": lambda: torch.ones(4, device=1).sort()[1],
    "deepcopy": lambda: copy.deepcopy(torch.ones(2, device=1)),
    "legacy type": lambda: torch.cuda.LongTensor([1], device=1),
    "module": lambda: nn.BatchNorm1d(2).to(1).running_mean,
    "module made there": lambda: nn.Linear(2, 2, device=SECOND).weight,
    "meta": lambda: nn.Linear(2, 2, device="meta").to_empty(device=SECOND).weight,
    "sparse": lambda: torch.ones(2, device=1).to_sparse(),
}
MISTAKES = {
    "no such GPU": (lambda: torch.ones(1).cuda(2), "there is no cuda:2"),
    "set_device": (lambda: torch.cuda.set_device(2), "invalid device ordinal"),
    "two GPUs": (lambda: torch.ones(2, device=0) + torch.ones(2, device=1), "cuda:1 and cuda:0"),
    "input left behind": (lambda: nn.Linear(2, 2).cuda(0)(torch.ones(2)), "cuda:0 and cpu"),
    "embedding": (lambda: nn.Embedding(2, 2).cuda(0)(torch.tensor([1])), "cuda:0 and cpu"),
    "cat": (lambda: torch.cat([torch.ones(2), torch.ones(2, device=0)]), "cuda:0 and cpu"),
    "GPU indices": (lambda: torch.ones(2)[torch.tensor([0], device=0)], "cuda:0 and cpu"),
    "from_numpy": (lambda: torch.from_numpy(numpy.ones(2)) * torch.ones(2).cuda(0), "and cpu"),
    "numpy": (lambda: torch.ones(2, device=0).numpy(), "to numpy"),
}


def test_each_way_onto_a_gpu_leads_there():
    found = {name: make().device for name, make in WAYS_ONTO_THE_SECOND.items()}
    assert found == dict.fromkeys(WAYS_ONTO_THE_SECOND, SECOND)
    with SECOND:
        assert torch.ones(1).device == torch.get_default_device() == SECOND


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_and_names_its_line(mistake):
    make, words = MISTAKES[mistake]
    line = make.__code__.co_firstlineno
    with pytest.raises((RuntimeError, TypeError), match=rf"{words}.*test_devices.py:{line}\)"):
        make()


def test_a_move_copies_and_staying_does_not():
    host = torch.zeros(2)
    moved = host.cuda().add_(1)
    assert (host.tolist(), host.is_cuda, moved.is_cuda) == ([0, 0], False, True)
    assert moved.cuda() is moved
    assert moved.cpu().add_(1).numpy().tolist() == [2, 2] != moved.tolist()


def test_backward_and_threads_see_the_gpus_too(world):
    seen = []
    weight = torch.ones(2, device=world.device, requires_grad=True)
    weight.register_hook(lambda gradient: seen.append(torch.ones(1, device="cuda").device))
    weight.sum().backward()
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1).cuda().device))
    thread.start()
    thread.join()
    assert [weight.grad.device, *seen] == [world.device, world.device, torch.device("cuda", 0)]


def test_a_file_loads_onto_the_gpu_that_it_was_saved_from():
    torch.save(torch.ones(2, device=1), file := io.BytesIO())
    places = [None, "cpu", "cuda:0", {"cuda:1": "cuda:0"}, lambda storage, _: storage.cuda(1)]
    loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=one) for one in places]
    assert [str(one.device) for one in loaded] == ["cuda:1", "cpu", "cuda:0", "cuda:0", "cuda:1"]


def test_a_gpus_random_numbers_are_apart_from_the_hosts():
    def draw(gpu_seed):
        torch.manual_seed(0)
        torch.cuda.manual_seed(gpu_seed)
        return torch.rand(3, device="cuda").tolist(), torch.rand(3).tolist()

    assert draw(1) == draw(1)
    assert (draw(1)[0] != draw(2)[0], draw(1)[1] == draw(2)[1]) == (True, True)
    generator = torch.Generator("cuda:1")
    assert (isinstance(generator, torch.Generator), generator.device) == (True, SECOND)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpoint_repeats_its_dropout(is_reentrant):
    inputs = torch.ones(64, device="cuda", requires_grad=True)
    # Not the public function's decorator, which would import dynamo.
    outputs = checkpoint.__wrapped__(F.dropout, inputs, use_reentrant=is_reentrant)
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs)


def test_mixed_precision_and_pinned_loaders_work():
    model, scaler = nn.Linear(2, 2).cuda(), torch.amp.GradScaler()
    [batch] = DataLoader(torch.ones(2, 2), 2, pin_memory=True)
    with torch.autocast("cuda"):
        outputs = model(batch.pin_memory().cuda(non_blocking=True))
        assert (outputs.dtype, torch.is_autocast_enabled()) == (torch.float16, True)
        assert outputs.softmax(0).dtype == torch.float32
    outputs.record_stream(torch.cuda.Stream())
    assert scaler.scale(outputs.float().sum()) == outputs.float().sum() * 2**16


def test_each_public_name_is_pretended_or_refused():
    from pytest_c10d.pretend import interface

    left = []
    for module in (torch.cuda, torch.accelerator):
        for name in set(module.__all__) - interface.PRETENDED[module.__name__].keys():
            value = getattr(module, name)
            is_refused = getattr(value, "__module__", None) == interface.__name__
            is_an_error = isinstance(value, type) and issubclass(value, Exception)
            left += [] if is_refused or is_an_error else [name]
    # Two constants, and submodules: amp wraps torch.amp, and the table has a row for the others.
    assert {name for name in left if f"torch.cuda.{name}" not in sys.modules} <= {
        "has_half",
        "has_magma",
    }
    assert {"graph", "CUDAGraph", "MemPool"} <= set(interface.refused_names(torch.cuda))
