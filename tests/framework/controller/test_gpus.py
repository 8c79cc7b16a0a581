"""Leases and placement, with real processes and make-believe devices."""

import dataclasses
import itertools
import json
import os
import stat
import subprocess
import sys
import tempfile
import types

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, World
from pytest_c10d.backends import machine, registry
from pytest_c10d.controller.gpus import leases, placement
from pytest_c10d.controller.gpus.leases import Lease
from pytest_c10d.errors import StartError
from pytest_c10d.marks.marker import Case

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="has no such modes or links")
HOLDER = """
import pathlib, random, sys
from pytest_c10d.controller.gpus.leases import Lease

folder, seed = pathlib.Path(sys.argv[1]), int(sys.argv[2])
chance = random.Random(seed)
for _ in range(15):
    names = chance.sample("abcd", 4)
    lease = Lease(folder, names, chance.randint(1, 4))
    claims = [folder / f"using-{names[index]}" for index in lease.indices]
    for claim in claims:
        claim.touch(exist_ok=False)
    sum(range(100_000))
    for claim in claims:
        claim.unlink()
    lease.release()
"""
ROCM = """
import types

class cuda:
    count = 4
    is_available = lambda: True
    init = lambda: setattr(cuda, "count", 2)
    device_count = lambda: cuda.count
    get_device_properties = lambda index: types.SimpleNamespace(uuid=["first", "second"][index])
"""
THREE_GPUS = """
    import pytest, torch
    from pytest_c10d.backends import machine

    machine.devices = lambda kind="gpu": ("a", "b", "c")
    torch.cuda.set_device = lambda index: None
"""


def test_leases_in_any_order_neither_overlap_nor_deadlock(tmp_path):
    holders = [subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, str(n)]) for n in range(4)]
    try:
        assert [holder.wait(300) for holder in holders] == [0] * 4
    finally:
        for holder in holders:
            holder.kill()


def test_a_killed_holders_lease_is_free(tmp_path):
    script = (
        "import pathlib, sys, os, time; "
        "from pytest_c10d.controller.gpus.leases import Lease; "
        "lease = Lease(pathlib.Path(sys.argv[1]), 'ab', 1); print(flush=True); time.sleep(600)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        other = Lease(tmp_path, "ab", 1)
        other.release()
        holder.kill()
    both = Lease(tmp_path, "ab", 2)
    both.release()
    assert (other.indices, both.indices) == ((1,), (0, 1))


@posix_only
def test_a_folder_that_is_open_to_all_is_sticky(tmp_path):
    folders = [tmp_path / name for name in ("private", "open", "new")]
    for folder, mode in zip(folders, (0o700, 0o777), strict=False):
        folder.mkdir()
        folder.chmod(mode)
    for folder in folders:
        Lease(folder, "a", 1).release()
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == [0o700, 0o1777, 0o1777]


@pytest.mark.skipif(sys.platform == "win32" or os.getuid(), reason="only root can give a file away")
def test_a_lock_that_another_user_has_made_is_shared(tmp_path):
    Lease(folder := tmp_path / "leases", "a", 1).release()
    for path in folder.iterdir():
        os.chown(path, 12345, 12345)
    lease = Lease(folder, "a", 1)
    lease.release()
    assert lease.indices == (0,)


@posix_only
@pytest.mark.parametrize("planted", ["link", "pipe", "long text"])
def test_a_note_that_somebody_has_planted_tells_nothing_and_holds_nobody_up(tmp_path, planted):
    first, said = Lease(tmp_path, "a", 1), []
    (secret := tmp_path / "secret").write_text("password")
    (note := tmp_path / "device-a.holder").unlink()
    {
        "link": lambda: note.symlink_to(secret),
        "pipe": lambda: os.mkfifo(note),
        "long text": lambda: note.write_text("\x1b[2J" * 1000 + "password"),
    }[planted]()
    Lease(tmp_path, "a", 1, say=lambda text: (said.append(text), first.release())).release()
    assert "password" not in said[0] and "\x1b" not in said[0]


@posix_only
def test_a_lock_that_is_a_link_is_refused(tmp_path):
    (tmp_path / "queue.lock").symlink_to(tmp_path / "victim")
    with pytest.raises(StartError, match="cannot lease GPUs"):
        Lease(tmp_path, "a", 1)
    assert not (tmp_path / "victim").exists()


def test_the_folder_is_the_same_whatever_the_temp_folder_is(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTEST_C10D_LEASE_DIR", raising=False)
    usual = leases.default_folder()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert leases.default_folder() == usual


def test_a_lease_says_whom_it_waits_for(tmp_path):
    first, said = Lease(tmp_path, "a", 1, "test_first"), []
    Lease(
        tmp_path, "a", 1, "test_second", lambda text: (said.append(text), first.release())
    ).release()
    process = f"process {os.getpid()}"
    assert said == [
        f"{process} (test_second) is waiting for 1 GPU(s), behind {process} (test_first)"
    ]


@pytest.mark.exhaustive
def test_under_xdist_tests_never_share_and_waiting_is_not_on_their_deadline(project):
    project.write("conftest.py", THREE_GPUS)
    project.write(
        "test_it.py",
        """
        import json, time, pytest, torch.distributed as dist
        from pytest_c10d import Backend

        PRETEND = Backend("pretend", backend="gloo", device="cuda")

        @pytest.mark.ranks(2, backend=PRETEND, timeout=3)
        @pytest.mark.parametrize("turn", range(4))
        def test_it(world, turn):
            begun = time.time()
            time.sleep(1.6)
            with open(f"use-{turn}-{world.rank}", "w") as file:
                json.dump([world.device.index, begun, time.time()], file)

        @pytest.mark.ranks(4, backend=PRETEND)
        def test_too_few(): pass
        """,
    )
    run = project.run("-n", "3", env={"PYTEST_C10D_LEASE_DIR": str(project.temp / "leases")})
    assert sorted(run.outcomes().values()) == ["passed"] * 4 + ["skipped"], run.output
    assert "needs 4 GPU(s) (cuda), found 3" in run["test_too_few"].text
    assert "is waiting for 2 GPU(s), behind process" in run.output
    uses = [json.loads(path.read_text()) for path in project.folder.glob("use-*")]
    assert len(uses) == 8
    for (one, begun, ended), (other, also_begun, also_ended) in itertools.combinations(uses, 2):
        assert one != other or ended <= also_begun or also_ended <= begun


@pytest.mark.exhaustive
def test_require_fails_for_missing_gpus_and_sharing_makes_do(project):
    project.write("conftest.py", THREE_GPUS)
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.ranks(4)
        def test_it(world):
            assert world.device.index == world.rank % 3
        """,
    )
    env = {"PYTEST_C10D_LEASE_DIR": str(project.temp / "leases")}
    chosen = "--c10d-backend=cuda:gloo"
    for demand in ([chosen], ["-o", "c10d_backend=cuda:gloo", "--c10d-require=cuda:gloo"]):
        missing = project.run(*demand, env=env)
        assert (missing.status, missing["test_it"].outcome) == (1, "failed")
        assert "needs 4 GPU(s) (cuda), found 3" in missing["test_it"].text
    promised = project.run(chosen, "--c10d-require=cuda:gloo=3", env=env)
    assert (promised.status, promised["test_it"].outcome) == (0, "skipped")
    project.run(chosen, "--c10d-share-gpu", env=env).assert_all_passed(1)


@pytest.mark.exhaustive
def test_devices_that_only_a_setup_brings_are_counted_in_the_rank(project):
    project.write(
        "vendor.py",
        """
        import types, torch
        from pytest_c10d import Backend

        def load():
            torch.utils.rename_privateuse1_backend("toy")
            module = types.SimpleNamespace(device_count=lambda: 1, set_device=lambda index: None)
            torch.toy = module

        TOY = Backend("toy", backend="gloo", device="toy", setup=load)
        """,
    )
    test = "import pytest\n@pytest.mark.ranks(1, 2, init=False)\ndef test_it(): pass"
    project.write("test_it.py", test)
    run = project.run("-o", "c10d_backend=vendor:TOY")
    assert run.outcomes() == {"test_it[toy-1]": "passed", "test_it[toy-2]": "skipped"}, run.output
    assert "needs 2 GPU(s) (toy), found 1" in run["test_it[toy-2]"].text
    required = project.run("--c10d-backend=vendor:TOY")
    assert required["test_it[toy-2]"].outcome == "failed"


@pytest.mark.parametrize("text", ["musa:mccl", "cpu:gloo,mlu:cncl", "unheardof:uccl"])
def test_an_accelerators_backend_is_no_module(text):
    assert registry.resolve(text).device == text.split(",")[-1].partition(":")[0]


@pytest.mark.parametrize(
    ("version", "variable", "distinct"),
    [((2, 29, 7), "NCCL_HOSTID", 2), ((2, 30, 1), "NCCL_MULTI_RANK_GPU_ENABLE", 1)],
)
def test_nccl_is_told_to_share_in_the_way_that_it_knows(
    monkeypatch, tmp_path, version, variable, distinct
):
    monkeypatch.setenv("PYTEST_C10D_LEASE_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "devices", lambda kind: ("only",))
    monkeypatch.setattr(machine, "nccl_version", lambda: version)
    monkeypatch.setattr(machine, "is_rocm", lambda: False)
    placed = placement.place(Case(NCCL, 2), 0, True, "a test", print)
    placed.lease.release()
    assert placed.devices == (0, 0)
    assert len({env[variable] for env in placed.env}) == distinct


@pytest.mark.parametrize(("release", "is_told"), [("2.14.1", False), ("2.15.0.dev1", True)])
def test_an_nccl_that_ignores_set_device_is_told_its_gpu(monkeypatch, release, is_told):
    given, leased = {}, torch.device("cuda", 3)
    monkeypatch.setattr(machine, "torch_version", lambda: release)
    monkeypatch.setattr(dist, "init_process_group", lambda *args, **more: given.update(more))
    World(0, 2, leased, NCCL, 1, object, object, None).init_group()
    assert given["device_id"] == (leased if is_told else None)


def test_a_backend_that_makes_its_own_group_gets_the_first_gpus(monkeypatch):
    offered = []
    monkeypatch.setattr(machine, "devices", lambda kind: "abcd")
    lease = types.SimpleNamespace(indices=(0, 1))
    monkeypatch.setattr(leases, "Lease", lambda _, names, *a, **k: offered.append(names) or lease)
    for backend in (NCCL, dataclasses.replace(NCCL, init=lambda world, store, timeout: None)):
        placement.place(Case(backend, 2), 0, False, "a test", print)
    assert offered == ["abcd", "ab"]


def test_devices_are_counted_after_the_runtime_has_started(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(ROCM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert machine.devices.__wrapped__("cuda") == ("first", "second")
