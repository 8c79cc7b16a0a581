"""Ranks with torchrun's variables, and faults on purpose. Names say what must come of each."""

import os
import signal
import socket
import sys
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from pytest_c10d.common.loopback import NO_DNS

ranks = pytest.mark.ranks
own_group = ranks(2, torchrun_env=True, init=False)
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="needs a TCPStore")


def total(value=1, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def test_passes_with_no_variables_in_pytest():
    assert "RANK" not in os.environ


@ranks(4, nodes=2, init=False, env={"ROLE_NAME": "mine"})
def test_passes_on_two_nodes(world):
    wanted = {
        "RANK": world.rank,
        "ROLE_RANK": world.rank,
        "LOCAL_RANK": [0, 1, 0, 1][world.rank],
        "GROUP_RANK": [0, 0, 1, 1][world.rank],
        "WORLD_SIZE": 4,
        "ROLE_WORLD_SIZE": 4,
        "LOCAL_WORLD_SIZE": 2,
        "GROUP_WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "ROLE_NAME": "mine",
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    assert {name: os.environ[name] for name in wanted} == {k: str(v) for k, v in wanted.items()}
    assert dist.is_torchelastic_launched()
    dist.init_process_group("gloo")
    assert total(dist.get_rank()) == 6


@not_on_windows
@ranks(2, torchrun_env=True, init=False, env=NO_DNS)
def test_passes_on_ports_given_and_chosen(world):
    port = int(os.environ["MASTER_PORT"])
    owners = [one.laddr.ip for one in psutil.net_connections() if one.laddr.port == port]
    assert set(owners) == {"127.0.0.1"}
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    if world.rank == 0:
        # torch joins this server, where its own would listen on every interface.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            own, descriptor = listener.getsockname()[1], listener.detach()
        _server = dist.TCPStore(
            "127.0.0.1", own, is_master=True, multi_tenant=True, master_listen_fd=descriptor
        )
        store.set("port", str(own))
    os.environ["MASTER_PORT"] = store.get("port").decode()
    dist.init_process_group("gloo")
    assert total() == 2


@ranks(2, init=False)
def test_fails_for_want_of_rank():
    dist.init_process_group("gloo")


@ranks(3, nodes=2)
def test_is_refused_for_its_nodes():
    pass


@ranks(3, isolation="none")
def test_passes_after_a_death(world):
    survivors = world.new_group([1, 2], timeout=timedelta(seconds=60))
    group = world.new_group(timeout=timedelta(seconds=5))
    dist.barrier()
    if world.rank == 0:
        world.die()
    with pytest.raises(RuntimeError):
        total(group=group)
    assert total(group=survivors) == 2


@ranks(3, isolation="none")
def test_passes_on_whole_ranks_again(world):
    assert total() == 3


@ranks(2)
def test_passes_after_a_freeze(world):
    group = world.new_group(timeout=timedelta(seconds=2))
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if world.rank == 1:
        world.freeze()
    with pytest.raises(RuntimeError, match="Timed out"):
        total(group=group)
    assert psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED or sys.platform == "win32"


@ranks(2)
def test_passes_with_a_death_from_a_thread(world):
    dist.barrier()
    if world.rank == 1:
        threading.Thread(target=world.die).start()
        threading.Event().wait()


@ranks(2)
def test_skips_as_its_survivor_does(world):
    dist.barrier()
    if world.rank == 0:
        world.die()
    pytest.skip("alone")


@ranks(2)
def test_fails_with_broken_recovery(world):
    group = world.new_group(timeout=timedelta(seconds=5))
    dist.barrier()
    if world.rank == 1:
        world.die()
    total(group=group)


@ranks(2)
def test_fails_waiting_for_the_frozen(world):
    dist.barrier()
    if world.rank == 1:
        world.freeze()
    total()


@ranks(3)
def test_fails_for_a_second_death(world):
    dist.barrier()
    if world.rank == 1:
        world.die()
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGTERM)


@ranks(2)
def test_fails_with_nobody_left(world):
    dist.barrier()
    world.die() if world.rank else world.freeze()
