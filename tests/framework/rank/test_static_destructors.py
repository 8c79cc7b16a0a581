"""torch's own destructors are left out only where no thread is left for them to crash."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")

# A handler that is registered before the mark stands for torch's. It removes a folder.
TEMPLATE = """
import ctypes, os, sys, threading, time, types
from pytest_c10d import gc_pause
from pytest_c10d._compat import python_api
from pytest_c10d.rank import static_destructors

def start_thread():
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

profiler = types.SimpleNamespace(_prepare_profiler=start_thread)
sys.modules["torch.autograd.profiler"] = profiler
library, folder = ctypes.CDLL(None), ctypes.c_char_p(os.fsencode(sys.argv[1]))
library["__cxa_atexit"](library.rmdir, folder, None)
python_api.keep_for_good(folder)
static_destructors.mark(None)
if not (pid := os.fork()):
    os.setpgid(0, 0)
    started = threading.Event()
    threading.Thread(target=gc_pause.repeat_unnoticed, args=(started.set,), daemon=True).start()
    started.wait()
    gc_pause.turn.acquire()
    eval(sys.argv[2])
    static_destructors.stop_before_them()
    python_api.exit_python(0)
status = os.waitpid(pid, os.WUNTRACED)[1]
is_ended = static_destructors.end_or_continue(pid, os.WSTOPSIG(status))
os._exit(os.waitpid(pid, 0)[1] != (9 if is_ended else 0))
"""


@pytest.mark.parametrize(
    ("action", "have_run"),
    [
        ("None", False),
        ("profiler._prepare_profiler()", False),
        ("start_thread()", True),
        ("profiler._prepare_profiler(), start_thread()", True),
    ],
)
def test_they_run_if_a_thread_is_left(tmp_path, action, have_run):
    (folder := tmp_path / "folder").mkdir()
    subprocess.run([sys.executable, "-c", TEMPLATE, folder, action], check=True, timeout=60)
    assert folder.exists() != have_run
