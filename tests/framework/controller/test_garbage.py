"""pytest's process skips searches for garbage only where that loses nothing."""

import gc
import subprocess
import sys

import pytest

from pytest_c10d.controller import garbage

AT_EXIT = """
import atexit, gc, io, sys

atexit.register(lambda: print(gc.get_freeze_count() > 1000))
from pytest_c10d.controller import garbage

cycle = [open(sys.argv[1], "w") if sys.argv[1:] else io.StringIO()]
cycle.append(cycle)
cycle[0].write("kept")
garbage.ignore_what_exists()
garbage.leave_to_the_exit()
"""
MIXED = """
    import gc, weakref, pytest

    class Cycle:
        def __init__(self):
            self.me = self

    HELD = [Cycle()]

    @pytest.mark.ranks(1)
    def test_ranked(): pass

    def test_plain():
        reference = weakref.ref(HELD.pop())
        gc.collect()
        assert reference() is None
"""


@pytest.mark.parametrize("has_a_file", [False, True])
def test_the_exit_searches_only_if_something_is_unsaved(tmp_path, has_a_file):
    command = [sys.executable, "-c", AT_EXIT, *[tmp_path / "file"] * has_a_file]
    is_skipped = subprocess.check_output(command, text=True, timeout=60).strip()
    assert is_skipped == str(not has_a_file)


def test_a_plain_test_beside_ranked_ones_sees_its_garbage_collected(project):
    project.write("test_it.py", MIXED)
    # Without the recorder, which freezes what has been collected.
    run = project.finish(project.module("-m", "pytest"))
    assert "2 passed" in run.output


@pytest.mark.parametrize("own", [None, 12345])
def test_the_threshold_comes_back_unless_a_module_has_set_its_own(own):
    before = gc.get_threshold()
    try:
        with garbage.put_off():
            assert gc.get_threshold()[0] == 0
            if own:
                gc.set_threshold(own)
        assert gc.get_threshold()[0] == (own or before[0])
    finally:
        gc.set_threshold(*before)
