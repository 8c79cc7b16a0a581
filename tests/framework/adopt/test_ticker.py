"""The watcher's thread is not there when a test forks."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, threading, psutil
from pytest_c10d.adopt.ticker import Ticker

counts, ticked = [], threading.Event()
count = lambda: counts.append(psutil.Process().num_threads())
# Hooks for before a fork run from the last to the first.
os.register_at_fork(before=count)
ticker = Ticker(ticked.set)
for _ in range(20):
    count()
    os.waitpid(os.fork() or os._exit(0), 0)
ticked.clear()
assert ticked.wait(60)
ticker.close()
os.waitpid(os.fork() or os._exit(0), 0)
count()
print(*counts)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the thread's end seen")
def test_it_is_gone_at_each_fork_and_ticks_again_after():
    counts = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=120)
    assert counts.split() == ["2", "1"] * 20 + ["1", "1"]
