"""What only a TCPStore has: a server, a port and clients."""

import signal
import sys
import threading
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

from pytest_c10d import skip_if_win32
from pytest_c10d.common import AbstractStoreTest
from pytest_c10d.common.blocking import BackgroundCall, meet
from pytest_c10d.common.loopback import HOST, NO_DNS, NOT_ON_WINDOWS, serve

pytestmark = [
    pytest.mark.ranks(1, backend=AbstractStoreTest.backend, init=False, timeout=30, env=NO_DNS),
    skip_if_win32(NOT_ON_WINDOWS),
]
busy_port = pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere a port that is busy on loopback can still be bound"
)


@pytest.fixture(params=["libuv", "legacy"])
def use_libuv(request):
    if request.param == "legacy":
        request.getfixturevalue("legacy_server")
    return request.param == "libuv"


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return {tuple(one.laddr) for one in sockets if one.status == "LISTEN"}


def test_server_adopts_a_socket(use_libuv):
    # A kept rank may still have an earlier test's server.
    before = listening()
    server = serve(use_libuv=use_libuv)
    assert listening() - before == {(HOST, server.port)}
    assert (server.host, server.libuvBackend) == (HOST, use_libuv)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch still has the legacy server")
def test_asking_for_the_legacy_server_only_warns():
    with pytest.warns(FutureWarning, match="use_libuv"):
        assert serve(use_libuv=False).libuvBackend


@busy_port
def test_second_server_on_a_port_is_refused(use_libuv):
    server = serve(use_libuv=use_libuv)
    with pytest.raises(dist.DistNetworkError, match=r"(?i)address already in use"):
        dist.TCPStore(HOST, server.port, is_master=True, use_libuv=use_libuv)


def test_tenants_share_a_server(use_libuv):
    first = serve(multi_tenant=True, use_libuv=use_libuv)
    second = dist.TCPStore(HOST, first.port, is_master=True, multi_tenant=True, use_libuv=use_libuv)
    assert first.add("counter", 1) == 1
    del first
    assert second.add("counter", 1) == 2


@busy_port
def test_second_server_defers_to_the_elastic_agent(use_libuv, monkeypatch):
    agent = serve(use_libuv=use_libuv)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "1")
    monkeypatch.setenv("MASTER_ADDR", HOST)
    monkeypatch.setenv("MASTER_PORT", str(agent.port))
    worker = dist.TCPStore(HOST, agent.port, is_master=True, use_libuv=use_libuv)
    assert (agent.add("counter", 1), worker.add("counter", 1)) == (1, 2)


@pytest.mark.parametrize("world_size", [None, 17])
def test_many_clients_share_the_data(use_libuv, world_size):
    server = serve(world_size=world_size, wait_for_workers=False, use_libuv=use_libuv)
    clients = [dist.TCPStore(HOST, server.port, world_size) for _ in range(16)]
    assert [client.add("counter", 1) for client in clients] == list(range(1, 17))
    del clients[::2]
    assert {store.get("counter") for store in (server, *clients)} == {b"16"}


def test_server_gives_up_on_absent_clients():
    start = partial(serve, world_size=2, timeout=timedelta(seconds=0.9))
    error = BackgroundCall("starting the server", start).times_out(0.9)
    assert isinstance(error, dist.DistStoreError)
    assert "1/2 clients" in str(error)


def test_world_size_0_is_refused():
    with pytest.raises(ValueError, match="world size"):
        serve(world_size=0)


def test_signal_does_not_end_a_wait(use_libuv):
    server = serve(use_libuv=use_libuv)
    client = dist.TCPStore(HOST, server.port)
    received = []
    signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    before = set(threading.enumerate())
    waiting = BackgroundCall("get", partial(client.get, "key"))
    (thread,) = set(threading.enumerate()) - before
    waiting.check_blocked("the key is missing")
    signal.pthread_kill(thread.ident, signal.SIGUSR1)
    waiting.check_blocked("only a signal has come")
    server.set("key", "value")
    assert waiting.result() == b"value"
    assert received == [signal.SIGUSR1]


@pytest.mark.ranks(2)
def test_waiting_client_notices_that_the_server_has_gone(world, use_libuv):
    if world.rank == 0:
        server = serve(use_libuv=use_libuv)
        world.store.set("port", str(server.port))
        meet(world, "blocked")
        del server
        return
    client = dist.TCPStore(HOST, int(world.store.get("port")))
    waiting = BackgroundCall("get", partial(client.get, "key"))
    waiting.check_blocked("the key is missing")
    meet(world, "blocked")
    assert isinstance(waiting.error(), dist.DistNetworkError)
