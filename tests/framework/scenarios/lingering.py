import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


def leave_things_behind(rank):
    child = subprocess.Popen(SLEEPER)
    # macOS has no subreaper, so there a daemon whose parent has ended gets away.
    daemon = subprocess.Popen(SLEEPER, start_new_session=sys.platform != "darwin")
    tempfile.mkdtemp()
    Path(f"{rank}.tmp").write_text(f"{child.pid} {daemon.pid}")
    Path(f"{rank}.tmp").rename(f"{rank}.pids")


@pytest.mark.ranks(2)
def test_waits(world):
    leave_things_behind(world.rank)
    while not Path("go").exists():
        time.sleep(0.01)
