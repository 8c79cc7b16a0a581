"""Launches each program in this folder: for real if REAL is set, and else on this runner."""

import importlib
import os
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
MODULES = {name: importlib.import_module(name) for name in RANKED}


def torchrun(path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torch.distributed.run.main(["--nproc-per-node=2", *address, str(path)])


def with_its_marker(name):
    text = PROGRAMS[name].read_text()
    keywords = {"env": {"FLAVOUR": "mint"}} if "FLAVOUR" in text else {}
    marker = pytest.mark.ranks(2, init=False, torchrun_env="get('RANK')" in text, **keywords)
    return pytest.param(name, marks=marker)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in RANKED + SPAWNED])
def test_script(name, run_ranks, monkeypatch):
    monkeypatch.setenv("FLAVOUR", "mint")
    torchrun(PROGRAMS[name]) if IS_REAL else run_ranks.script(2, PROGRAMS[name])


@pytest.mark.parametrize("name", SPAWNED)
def test_spawn(name, monkeypatch):
    work = importlib.import_module(name).work
    monkeypatch.setenv("FLAVOUR", "mint")
    torch.multiprocessing.spawn(work, nprocs=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [with_its_marker(name) for name in RANKED])
def test_ranked(name, world):
    MODULES[name].work(world.rank)
