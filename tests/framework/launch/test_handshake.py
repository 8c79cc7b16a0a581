"""Who may join the control channel. The test plays each side, on sockets of its own."""

import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from pytest_c10d.errors import StartError
from pytest_c10d.launch.torchrun import handshake
from pytest_c10d.launch.torchrun_env import TorchrunLaunch
from pytest_c10d.protocol.hosts import Position

KEY = "pytest-c10d/leader"
ONE_HOST = [TorchrunLaunch(Position(rank, rank, 0, 2), 2, "127.0.0.1") for rank in range(2)]
TWO_HOSTS = [TorchrunLaunch(Position(rank, 0, rank, 1), 2, "127.0.0.1") for rank in range(2)]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="has no Unix sockets")


@pytest.fixture
def store(monkeypatch, tmp_path):
    def join(launch=None, seconds=None):
        joined = dist.FileStore(str(tmp_path / "store"), -1)
        joined.set_timeout(timedelta(seconds=60))
        return joined

    monkeypatch.setattr(handshake, "_rendezvous", join)
    monkeypatch.setenv(handshake.SECRET, "sixteen letters!")
    return join()


@pytest.fixture
def lead(store):
    with ThreadPoolExecutor() as pool:

        def lead(launch):
            store.set("pytest-c10d/other-host", "127.0.0.1")
            return pool.submit(list, handshake.accept(launch, 60)), store.get(KEY).decode()

        yield lead


def follow(launch, accepted):
    theirs = handshake.connect(launch, 60)
    [ours] = accepted.result()
    theirs.send("hello")
    assert ours.connection.recv() == "hello"
    ours.close()
    theirs.close()


def listening():
    found = psutil.Process().net_connections("inet")
    return {one.laddr for one in found if one.status == psutil.CONN_LISTEN}


@posix_only
def test_on_one_host_there_is_no_port_and_the_socket_is_private(lead, monkeypatch):
    monkeypatch.delenv(handshake.SECRET)
    handshake.check_secret(ONE_HOST[0])
    before = listening()
    accepted, token = lead(ONE_HOST[0])
    folder = handshake._private_folder(token)
    seen = listening(), stat.S_IMODE(folder.stat().st_mode)
    follow(ONE_HOST[1], accepted)
    assert seen == (before, 0o700)
    assert not folder.exists()


@posix_only
def test_a_follower_enters_no_folder_that_others_can(store, monkeypatch, tmp_path):
    monkeypatch.setattr(handshake, "SHORT_TEMP", tmp_path)
    handshake._private_folder("open").mkdir()
    handshake._private_folder("open").chmod(0o777)
    store.set(KEY, "open")
    with pytest.raises(StartError, match="not this user's alone"):
        handshake.connect(ONE_HOST[1], 60)


@pytest.mark.parametrize("secret", ["", "short"])
def test_several_hosts_need_a_secret(monkeypatch, secret):
    monkeypatch.setenv(handshake.SECRET, secret)
    with pytest.raises(StartError, match="Set PYTEST_C10D_SECRET to the same"):
        handshake.check_secret(TWO_HOSTS[0])


def test_reading_the_store_is_not_enough_to_join(lead, monkeypatch):
    accepted, text = lead(TWO_HOSTS[0])
    address, port, _ = text.split()
    assert address == "127.0.0.1"
    with socket.create_connection((address, port)) as stranger:
        # The leader has its key by the time that it sends a challenge.
        stranger.recv(1, socket.MSG_PEEK)
        with monkeypatch.context() as patch, pytest.raises(handshake.AuthenticationError):
            patch.delenv(handshake.SECRET)
            handshake._shake_hands(stranger, text, 60, is_leader=False)
    follow(TWO_HOSTS[1], accepted)


def test_an_answer_that_was_meant_for_another_address_is_refused(lead):
    accepted, text = lead(TWO_HOSTS[0])
    address, port, token = text.split()
    with (
        socket.create_connection((address, port)) as relay,
        pytest.raises(handshake.AuthenticationError),
    ):
        handshake._shake_hands(relay, f"{address} 1 {token}", 60, is_leader=False)
    follow(TWO_HOSTS[1], accepted)


def test_a_handshake_that_stalls_after_its_first_byte_times_out(lead, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.2)
    accepted, text = lead(TWO_HOSTS[0])
    with socket.create_connection(tuple(text.split()[:2]), 60) as staller:
        staller.recv(1)
        monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 60)
        staller.send(b"\x20")
        follow(TWO_HOSTS[1], accepted)
