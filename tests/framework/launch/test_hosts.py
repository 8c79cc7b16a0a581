"""The leader's requests, over a real socket, to a follower that this test plays."""

import socket
import types

import pytest

from pytest_c10d.launch.torchrun import handshake
from pytest_c10d.launch.torchrun.leader import Leader, RemoteHost
from pytest_c10d.launch.torchrun.link import HEARTBEAT, Link
from pytest_c10d.protocol.hosts import Answer, Hello, Position


@pytest.fixture
def links():
    with socket.create_server(("127.0.0.1", 0)) as server:
        follower = Link(socket.create_connection(server.getsockname()))
        leader = Link(server.accept()[0])
    follower.send(Hello(Position(1, 0, 1, 1), "there"))
    yield leader, follower
    leader.close()
    follower.close()


def test_an_answer_goes_to_the_request_with_its_id(links):
    leader, follower = links
    host = RemoteHost(leader, 60)
    first = host.tell("warm_up", ())
    follower.send(Answer(first + 1, "to the second"))
    follower.send(Answer(first, "to the first"))
    assert host.ask("finish", 1) == "to the second"
    assert not host.is_lost


def test_the_ranks_of_a_host_share_one_folder(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        theirs = [Link(socket.create_connection(server.getsockname())) for _ in range(3)]
        ours = [Link(server.accept()[0]) for _ in range(3)]
    for rank, link in enumerate(theirs, 1):
        link.send(Hello(Position(rank, rank % 2, rank // 2, 2), "name", f"folder {rank}"))
    monkeypatch.setattr(handshake, "accept", lambda launch, seconds: iter(ours))
    Leader(types.SimpleNamespace(position=Position(0, 0, 0, 2)), 60, tmp_path).welcome(0, {})
    told = [link.connection.recv().args[0] for link in theirs]
    assert told == [str(tmp_path), "folder 2", "folder 2"]
    for link in (*theirs, *ours):
        link.close()


def test_a_follower_that_lives_but_does_not_answer_is_lost(links):
    leader, follower = links
    host = RemoteHost(leader, 0.05)
    follower.send(HEARTBEAT)
    assert host.ask("finish", 1) is None
    assert host.is_lost
