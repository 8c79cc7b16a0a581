"""The suite's test of a real interpreter's exit, on a backend whose destructor crashes."""

import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's exit handlers")
@pytest.mark.exhaustive
def test_a_crash_in_a_static_destructor_is_found(project):
    project.write(
        "test_it.py",
        """
        import ctypes
        from pytest_c10d import Backend
        from pytest_c10d.common import AbstractCommTest

        def load():
            libc = ctypes.CDLL(None)
            libc.__cxa_atexit(libc.abort, None, None)

        class TestComm(AbstractCommTest):
            backend = Backend("fragile", backend="gloo", setup=load)
        """,
    )
    result = project.run("-k", "exits_cleanly")["test_interpreter_exits_cleanly"]
    assert "a Python that had used fragile ended with signal 6" in result.text
