"""Registering a backend, and the strings that name backends."""

import pytest
import torch
import torch.distributed as dist
from torch.futures import Future

from pytest_c10d import Backend

# Registering changes the whole process.
in_own_process = pytest.mark.ranks(
    1, backend=Backend("none", backend="gloo"), init=False, isolation="process"
)


class FinishedWork(dist.Work):
    def wait(self, timeout=None):
        return True

    def get_future(self):
        future = Future()
        future.set_result([])
        return future


class RecordingGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.calls = []

    def getBackendName(self):
        return "recording"

    def _record(self, *call):
        self.calls.append(call)
        return FinishedWork()

    def allreduce(self, tensors, opts):
        return self._record("allreduce", tensors[0].tolist(), opts.reduceOp.op.name)

    def broadcast(self, tensors, opts):
        return self._record("broadcast", tensors[0].tolist(), opts.rootRank)

    def allgather(self, outputs, inputs, opts):
        return self._record("allgather", inputs[0].tolist(), len(outputs[0]))

    def reduce_scatter(self, outputs, inputs, opts):
        return self._record("reduce_scatter", outputs[0].tolist(), len(inputs[0]))

    def barrier(self, opts):
        return self._record("barrier")

    def send(self, tensors, peer, tag):
        return self._record("send", tensors[0].tolist(), peer, tag)

    def recv(self, tensors, peer, tag):
        return self._record("recv", tensors[0].tolist(), peer, tag)

    def shutdown(self):
        self._record("shutdown")

    def abort(self):
        self._record("abort")


@pytest.fixture
def group(world):
    """Rank 1 of 3. It only records, so it needs no peers."""
    dist.Backend.register_backend("recording", RecordingGroup, devices=["cpu"])
    dist.init_process_group("recording", store=world.store, rank=1, world_size=3)
    return dist.group.WORLD


@in_own_process
def test_registered_backend_becomes_known():
    assert not hasattr(dist.Backend, "RECORDING")
    assert not dist.is_backend_available("recording")
    dist.Backend.register_backend("Recording", RecordingGroup, devices=["cpu", "cuda"])
    assert dist.Backend.RECORDING == dist.Backend("RECORDING") == "recording"
    assert dist.is_backend_available("recording")
    devices = dist.BackendConfig("recording").get_device_backend_map()
    assert devices == {"cpu": "recording", "cuda": "recording"}


@in_own_process
def test_python_group_receives_the_calls(group):
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("recording", 1, 3)
    tensor = torch.tensor([5])
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    dist.broadcast(tensor, 2)
    dist.all_gather([tensor] * 3, tensor)
    dist.reduce_scatter(tensor, [tensor] * 3)
    dist.barrier()
    dist.send(tensor, 2, tag=7)
    dist.recv(tensor, 0, tag=8)
    dist.destroy_process_group()
    assert group.calls == [
        ("allreduce", [5], "MAX"),
        ("broadcast", [5], 2),
        ("allgather", [5], 3),
        ("reduce_scatter", [5], 3),
        ("barrier",),
        ("send", [5], 2, 7),
        ("recv", [5], 0, 8),
        ("shutdown",),
    ]


@in_own_process
def test_python_group_receives_abort(group):
    dist.distributed_c10d._abort_process_group()
    assert group.calls == [("abort",)]
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        pytest.param("UCC", {"cpu": "ucc", "cuda": "ucc"}, id="plain"),
        pytest.param("cpu:mpi", {"cpu": "mpi"}, id="one-device"),
        pytest.param("CPU:MPI,cuda:Ucc", {"cpu": "mpi", "cuda": "ucc"}, id="two-devices"),
    ],
)
def test_backend_string_is_normalised(text, devices):
    config = dist.BackendConfig(text)
    assert config.get_device_backend_map() == devices
    assert str(config) == ",".join(f"{device}:{name}" for device, name in devices.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cpu:mpi,cpu:ucc", "Duplicate device"),
        ("cpu:mpi,ucc", "Invalid device:backend"),
        ("cpu:mpi:ucc", "Invalid device:backend"),
        ("cpu:mpi,", "Invalid device:backend"),
    ],
)
def test_malformed_backend_string_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        dist.BackendConfig(text)
