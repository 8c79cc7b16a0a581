"""The ranks' temp folder, when TMPDIR is too long for a Unix socket's path."""

import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no Unix sockets")

KILLED = """
    import os, pathlib, signal, socket, tempfile

    def listen(world):
        with socket.socket(socket.AF_UNIX) as server:
            # As long a name as a DataLoader's worker makes, and 4 for what macOS allows less.
            length = 33 + 4 * (os.uname()[0] == "Linux")
            server.bind(os.path.join(tempfile.gettempdir(), "s" * length))
        return tempfile.gettempdir()

    def test_it(run_ranks):
        pathlib.Path("temp").write_text(*run_ranks(1, listen))
        if os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.exhaustive
def test_sockets_fit_and_a_killed_run_leaves_only_what_pytest_prunes(project):
    project.with_cold_servers()
    long = project.temp / ("long" * 20)
    long.mkdir()
    project.write("test_it.py", KILLED)
    project.run(env={"TMPDIR": str(long), "KILL": "1"})
    short = Path(project.read("temp"))
    assert [name.partition("-of-")[0] for name in os.listdir(long)] == ["pytest"]
    assert long in short.resolve().parents

    short.resolve().parent.rename(long / "pruned")
    project.run(env={"TMPDIR": str(long)}).assert_all_passed(1)
    assert not short.is_symlink()
    assert not Path(project.read("temp")).is_symlink()
