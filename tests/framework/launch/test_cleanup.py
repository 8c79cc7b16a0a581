"""However pytest ends, nothing that it started stays."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

WINDOWS = sys.platform == "win32"
TERM = pytest.param("SIGTERM", marks=pytest.mark.exhaustive)
ENDINGS = ["normal", "SIGTERM"] if WINDOWS else ["normal", "SIGINT", TERM, "SIGKILL"]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def project(project):
    return project.with_cold_servers()


@pytest.fixture
def bystander():
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_process_outlives_pytest(project, start, ending, bystander):
    process = project.add("lingering").start(start)
    while len(list(project.folder.glob("*.pids"))) < 2:
        assert process.poll() is None, project.finish(process).output
        time.sleep(0.05)
    family = psutil.Process(process.pid).children(recursive=True)
    grandchildren = " ".join(path.read_text() for path in project.folder.glob("*.pids")).split()
    assert {int(pid) for pid in grandchildren} < {member.pid for member in family}

    if ending == "normal":
        project.write("go", "")
    else:
        process.send_signal(getattr(signal, ending))
    run = project.finish(process)

    # Milliseconds by design; the rest is room for a loaded machine.
    limit = time.monotonic() + 10
    while any(map(is_running, family)) and time.monotonic() < limit:
        time.sleep(0.05)
    assert not any(map(is_running, family))
    assert bystander.poll() is None
    assert (run.status == 0) == (ending == "normal")
    if ending in ("normal", "SIGINT"):
        left = {path.name.partition("-of-")[0] for path in project.temp.iterdir()}
        assert left - {"__pycache__"} == {"pytest", "recorder.py", "reports.jsonl"}


def test_ctrl_c_at_an_instruction_with_no_line_is_an_ordinary_interruption(project):
    project.write(
        "test_it.py",
        """
        def interrupted():
            raise KeyboardInterrupt

        interrupted.__code__ = interrupted.__code__.replace(co_linetable=b"")

        def test_it():
            interrupted()
        """,
    )
    run = project.run()
    assert run.status == pytest.ExitCode.INTERRUPTED, run.output
    assert "test_it.py:8: KeyboardInterrupt" in run.output


@pytest.mark.skipif(WINDOWS, reason="a Job Object does the keeper's work there")
@pytest.mark.parametrize("name", ["SIGKILL", TERM])
def test_a_killed_keeper_is_named_and_leaves_no_orphan(project, start, name):
    process = project.add("lingering").start(start)
    while len(list(project.folder.glob("*.pids"))) < 2:
        assert process.poll() is None, project.finish(process).output
        time.sleep(0.05)
    controller = psutil.Process(process.pid)
    family, keeper = controller.children(recursive=True), controller.children()[0]
    keeper.send_signal(getattr(signal, name))
    run = project.finish(process)
    assert f"its keeper, process {keeper.pid}, was killed by {name}" in run["test_waits"].text
    assert [member for member in family if is_running(member)] == []
