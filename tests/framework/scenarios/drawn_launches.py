"""Launches each program in this folder: for real if REAL is set, and else on this runner."""

import importlib
import os
import re
import socket
import sys
from pathlib import Path

import pytest
import torch.distributed.run
import torch.multiprocessing

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*_*/*_*.py"))}
IS_REAL = "REAL" in os.environ
sys.path += [str(path.parent) for path in PROGRAMS.values()]
RANKED = [name for name in PROGRAMS if name.startswith("ranked") and not IS_REAL]
SPAWNED = [name for name in PROGRAMS if name.startswith("spawn")]
# In a rank, as a test's own module is, and not inside the test.
MODULES = {name: importlib.import_module(name) for name in RANKED if name == os.getenv("PROGRAM")}
AS_A_TEST = """\
import os
import {name}

def test():
    {name}.work(int(os.environ["RANK"]))
"""


def size_of(name):
    return int(re.search(r"SIZE = (\d)", PROGRAMS[name].read_text())[1])


def isolation_of(name):
    return "group" if "IS_KEPT = True" in PROGRAMS[name].read_text() else "process"


def torchrun(name):
    command = [str(PROGRAMS[name])]
    if isolation_of(name) == "group":
        # A kept rank is a process of pytest, which loses some things that a script keeps.
        test = PROGRAMS[name].with_name("test.py")
        test.write_text(AS_A_TEST.format(name=name))
        command = ["-m", "pytest", "-p", "no:pytest_c10d.plugin", "--noconftest", str(test)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torch.distributed.run.main([f"--nproc-per-node={size_of(name)}", *address, *command])


def with_its_marker(name):
    text = PROGRAMS[name].read_text()
    env = {"FLAVOUR": "mint", "PROGRAM": name}
    isolation = isolation_of(name)
    marker = pytest.mark.ranks(
        size_of(name), init=False, torchrun_env="get('RANK')" in text, env=env, isolation=isolation
    )
    return pytest.param(name, marks=marker)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in RANKED + SPAWNED])
def test_script(name, run_ranks, monkeypatch):
    monkeypatch.setenv("FLAVOUR", "mint")
    torchrun(name) if IS_REAL else run_ranks.script(size_of(name), PROGRAMS[name])


@pytest.mark.parametrize("name", SPAWNED)
def test_spawn(name, monkeypatch):
    work = importlib.import_module(name).work
    monkeypatch.setenv("FLAVOUR", "mint")
    torch.multiprocessing.spawn(work, nprocs=size_of(name))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [with_its_marker(name) for name in RANKED])
def test_ranked(name, world):
    MODULES[name].work(world.rank)
