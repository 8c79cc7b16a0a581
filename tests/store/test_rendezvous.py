"""file://, env:// and tcp://."""

import importlib
import logging
import socket
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import skip_if_win32
from pytest_c10d.common import AbstractStoreTest
from pytest_c10d.common.blocking import BackgroundCall, meet
from pytest_c10d.common.loopback import HOST, NO_DNS, NOT_ON_WINDOWS, file_url, serve

ranks = partial(
    pytest.mark.ranks, backend=AbstractStoreTest.backend, init=False, timeout=30, env=NO_DNS
)
tcp = skip_if_win32(NOT_ON_WINDOWS)
VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (*VARIABLES, "USE_LIBUV", "TORCHELASTIC_USE_AGENT_STORE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def port(world, monkeypatch):
    """A port on loopback, whose socket is handed to the server that a rendezvous starts."""
    if world.rank != 0:
        yield int(world.store.get("port"))
        return
    with socket.create_server((HOST, 0)) as listener:
        monkeypatch.setattr(
            importlib.import_module("torch.distributed.rendezvous"),
            "TCPStore",
            lambda **given: dist.TCPStore(**given, master_listen_fd=listener.detach()),
        )
        world.store.set("port", str(listener.getsockname()[1]))
        yield listener.getsockname()[1]


@pytest.fixture
def closed_port():
    """Ours, so that nobody else can be listening on it."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


def set_variables(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setenv(name, str(value))


def check_meeting(world, meeting):
    store, rank, size = next(meeting)
    assert (rank, size) == (world.rank, world.size)
    store.set(f"from {rank}", str(rank))
    assert [int(store.get(f"from {peer}")) for peer in range(size)] == list(range(size))
    # Rank 0 may hold the server.
    meet(world, "done")


def test_unknown_scheme_is_refused():
    with pytest.raises(RuntimeError, match="No rendezvous handler for carrier-pigeon"):
        dist.rendezvous("carrier-pigeon://")


@pytest.mark.parametrize("name", ["rank", "world_size"])
def test_value_in_both_url_and_argument_is_refused(tmp_path, name):
    with pytest.raises(AssertionError, match="already"):
        dist.rendezvous(f"{file_url(tmp_path / 'store')}?{name}=1", **{name: 1})


@pytest.mark.parametrize(
    ("url", "missing"),
    [
        ("file://?rank=0&world_size=1", "path"),
        ("{file}?world_size=1", "rank"),
        ("{file}?rank=0", "world size"),
        ("tcp://{host}?rank=1&world_size=2", "port"),
        ("tcp://{host}:{port}?world_size=2", "rank"),
        ("tcp://{host}:{port}?rank=1", "world size"),
    ],
)
def test_missing_part_of_a_url_is_named(tmp_path, closed_port, url, missing):
    url = url.format(file=file_url(tmp_path / "store"), host=HOST, port=closed_port)
    with pytest.raises(ValueError, match=f"rendezvous: {missing} .*missing"):
        next(dist.rendezvous(url))


@pytest.mark.parametrize("missing", VARIABLES)
def test_missing_variable_is_named(monkeypatch, closed_port, missing):
    set_variables(monkeypatch, RANK=1, WORLD_SIZE=2, MASTER_ADDR=HOST, MASTER_PORT=closed_port)
    monkeypatch.delenv(missing)
    with pytest.raises(ValueError, match=f"variable {missing} expected"):
        next(dist.rendezvous("env://"))


@ranks(3)
def test_file(world):
    url = file_url(world.shared_dir / "store")
    check_meeting(world, dist.rendezvous(f"{url}?rank={world.rank}&world_size={world.size}"))


@tcp
@ranks(3)
def test_tcp(world, port):
    check_meeting(world, dist.rendezvous(f"tcp://{HOST}:{port}", world.rank, world.size))


@tcp
@ranks(2)
@pytest.mark.parametrize("source", ["variables", "arguments", "query"])
def test_env(world, port, monkeypatch, source):
    set_variables(monkeypatch, MASTER_ADDR=HOST, MASTER_PORT=port)
    if source == "variables":
        set_variables(monkeypatch, RANK=world.rank, WORLD_SIZE=world.size)
        meeting = dist.rendezvous("env://")
    elif source == "arguments":
        meeting = dist.rendezvous("env://", world.rank, world.size)
    else:
        set_variables(monkeypatch, RANK=7, WORLD_SIZE=9)
        meeting = dist.rendezvous(f"env://?rank={world.rank}&world_size={world.size}")
    check_meeting(world, meeting)


@tcp
@ranks(1)
def test_tcp_port_0_becomes_the_servers_port(port):
    store, _, _ = next(dist.rendezvous(f"tcp://{HOST}:0", 0, 1))
    assert store.port == port
    assert (store.add("counter", 1), dist.TCPStore(HOST, port).add("counter", 1)) == (1, 2)


@tcp
@ranks(1)
@pytest.mark.parametrize(
    ("query", "variable", "libuv"),
    [
        ("", None, True),
        ("", "0", False),
        ("?use_libuv=0", None, False),
        ("?use_libuv=1", "0", True),
    ],
)
def test_url_or_variable_picks_the_server(request, port, monkeypatch, query, variable, libuv):
    if not libuv:
        request.getfixturevalue("legacy_server")
    if variable:
        monkeypatch.setenv("USE_LIBUV", variable)
    store, _, _ = next(dist.rendezvous(f"tcp://{HOST}:{port}{query}", 0, 1))
    assert store.libuvBackend is libuv


@ranks(1)
def test_unreachable_server_is_an_error(closed_port):
    url, timeout = f"tcp://{HOST}:{closed_port}", timedelta(seconds=0.1)
    if sys.platform == "win32":
        # torch logs a C++ stack with this error, and takes seconds to load symbols for the first.
        with pytest.raises(dist.DistNetworkError):
            next(dist.rendezvous(url, 1, 2, timeout=timeout))
    meeting = dist.rendezvous(url, 1, 2, timeout=timeout)
    error = BackgroundCall("the rendezvous", partial(next, meeting)).times_out(0.1)
    assert isinstance(error, dist.DistNetworkError)


@ranks(1)
def test_init_leaves_the_root_logger_alone(tmp_path, monkeypatch):
    # With a handler in place, a stray `logging.info` would not add its own.
    monkeypatch.setattr(logging.root, "handlers", [])
    dist.init_process_group("gloo", file_url(tmp_path / "store"), rank=0, world_size=1)
    assert logging.root.handlers == []


@skip_if_win32("torch has no RPC there")
@ranks(1, isolation="process")
@pytest.mark.filterwarnings("ignore:You are using a Backend")  # RPC does, inside torch.
@pytest.mark.filterwarnings("ignore:torch.distributed.rpc is deprecated")
@pytest.mark.parametrize("scheme", ["file", "tcp"])
def test_rpc_and_a_group_meet_at_one_address(tmp_path, scheme):
    from torch.distributed import rpc

    if not rpc.is_available():
        pytest.skip("this build of torch has no RPC")
    # Both join this server, as they would the one that the first of them started.
    server = serve(multi_tenant=True)
    url = file_url(tmp_path / "store") if scheme == "file" else f"tcp://{HOST}:{server.port}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, num_worker_threads=2)
    rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
    try:
        dist.init_process_group("gloo", url, rank=0, world_size=1)
        tensor = rpc.rpc_sync("only", torch.neg, args=(torch.tensor([3]),))
        dist.all_reduce(tensor)
        assert tensor.tolist() == [-3]
    finally:
        rpc.shutdown()
