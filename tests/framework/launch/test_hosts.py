"""The leader's requests, over a real socket, to a follower that this test plays."""

import socket
import types

import pytest

from pytest_c10d.launch.torchrun import link as link_module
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


def test_a_neighbour_is_told_the_interface_that_reaches_the_other_hosts(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        theirs = [Link(socket.create_connection(server.getsockname())) for _ in range(2)]
        ours = [Link(server.accept()[0]) for _ in range(2)]
    for link, position in zip(theirs, [Position(1, 1, 0, 2), Position(2, 0, 1, 1)], strict=True):
        link.send(Hello(position, "name"))
    ours[1].own_address = "the address that the other host came in by"
    monkeypatch.setattr(link_module, "accept", lambda launch, seconds: iter(ours))
    monkeypatch.setattr(link_module, "interface_of", lambda it: "lo" if "127" in it else "eth0")
    Leader(types.SimpleNamespace(position=Position(0, 0, 0, 2)), 60).welcome(0, {})
    assert [link.connection.recv().args[-1] for link in theirs] == ["eth0", None]
    for link in (*theirs, *ours):
        link.close()


def test_a_follower_that_lives_but_does_not_answer_is_lost(links):
    leader, follower = links
    host = RemoteHost(leader, 0.05)
    follower.send(HEARTBEAT)
    assert host.ask("finish", 1) is None
    assert host.is_lost
