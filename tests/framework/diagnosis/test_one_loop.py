"""One of the real training loops, for CI. test_loops.py has them all."""

import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="a loader's worker cannot be forked there")
def test_a_skipped_step_is_named_beside_a_loaders_worker_and_progress_bars(project):
    run = project.add("loops").run("-k", "test_loader_and_bars")
    headline = run["test_loader_and_bars[bug-gloo-2]"].text.partition("\n")[0]
    assert headline.startswith("deadlock: rank 0 waits in all_reduce (DDP's gradient reduction)")
    assert "every rank must take the same number of steps" in headline
    assert run["test_loader_and_bars[twin-gloo-2]"].outcome == "passed"
