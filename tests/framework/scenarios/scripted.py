"""Each test acts out one entry of scripts.json."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from pytest_c10d import RankCrash, RankHang

RAISES = {"KeyError": KeyError, "RankCrash": RankCrash, "RankHang": RankHang}


def marks_of(script):
    yield pytest.mark.ranks(
        len(script["ranks"]), isolation=script["isolation"], timeout=script["timeout"]
    )
    if (xfail := script["xfail"]) is not None:
        raises = tuple(RAISES[name] for name in xfail["raises"]) or None
        yield pytest.mark.xfail(raises=raises, strict=xfail["strict"])


def act(script, world, phase):
    action, when, delay = script["ranks"][world.rank]
    if when == phase:
        time.sleep(delay)
        {
            "pass": lambda: None,
            "KeyError": lambda: {}["expected by some marks"],
            "ValueError": lambda: int("expected only by a bare mark"),
            "skip": lambda: pytest.skip("scripted"),
            "xfail": lambda: pytest.xfail("scripted"),
            "crash": lambda: os.kill(os.getpid(), signal.SIGTERM),
            "os._exit": lambda: os._exit(0),
            "sys.exit": lambda: sys.exit(0),
            "hang": lambda: time.sleep(3600),
        }[action]()
    if script["meeting"] == "barrier":
        dist.barrier()
    elif script["meeting"] == "store":
        world.store.set(f"{phase}/{world.rank}", "")
        world.store.wait([f"{phase}/{rank}" for rank in range(world.size)])


@pytest.fixture
def tearing_down(script, world):
    yield
    act(script, world, "teardown")


@pytest.fixture
def setting_up(script, world, tearing_down):
    act(script, world, "setup")


def make_test(script):
    @pytest.mark.parametrize("script", [script], ids=[""])
    def test(script, world, setting_up):
        act(script, world, "call")

    for mark in marks_of(script):
        test = mark(test)
    return test


for number, entry in enumerate(json.loads(Path("scripts.json").read_text())):
    globals()[f"test_{number}"] = make_test(entry)
