"""Ctrl-C, the end of each session, and the loss of what the runner stands on."""

import collections
import signal
import sys
import time

import pytest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and limits")
RANKED = "import pytest\n@pytest.mark.ranks(2)\ndef test_it(): pass"
INTERRUPTED = """
    import pathlib, time, pytest, torch, torch.distributed as dist

    def note(what):
        pathlib.Path(f"{what}.note").touch()

    @pytest.fixture(scope="session")
    def kept():
        yield
        note("kept")

    @pytest.mark.ranks(1, isolation="none")
    def test_before(kept): pass

    @pytest.fixture
    def cleans_up(world):
        yield
        note(f"down{world.rank}")
        time.sleep(TEARDOWN_SECONDS)
        note("slept")

    @pytest.mark.ranks(3, diagnose=False)
    def test_it(world, cleans_up):
        note(f"up{world.rank}")
        [lambda: time.sleep(600), dist.barrier, lambda: world.store.get("never")][world.rank]()
"""
HOOKS = """
    import filelock, os, pytest, pytest_c10d

    def note(config, what):
        with filelock.FileLock("lock"), open("diary", "a") as file:
            print(os.getpid(), pytest_c10d.is_rank(config), what, file=file)

    def pytest_configure(config):
        note(config, "configure")
        config.add_cleanup(lambda: note(config, "cleanup"))

    def pytest_sessionstart(session): note(session.config, "start")
    def pytest_sessionfinish(session): note(session.config, "finish")
    def pytest_unconfigure(config): note(config, "unconfigure")
    def pytest_terminal_summary(config): note(config, "summary")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(session):
        note(session.config, "loop")
        result = yield
        note(session.config, "looped")
        return result
"""


def await_notes(project, process, pattern, count):
    while len(list(project.folder.glob(f"{pattern}.note"))) < count:
        assert process.poll() is None, project.finish(process).output
        time.sleep(0.02)


def notes(project):
    return {path.stem for path in project.folder.glob("*.note")}


@posix_only
def test_ctrl_c_lets_every_rank_tear_down(project, start):
    project.write("test_it.py", INTERRUPTED.replace("TEARDOWN_SECONDS", "0"))
    process = project.start(start)
    await_notes(project, process, "up*", 3)
    process.send_signal(signal.SIGINT)
    assert project.finish(process).status == pytest.ExitCode.INTERRUPTED
    assert notes(project) >= {"down0", "down1", "down2", "kept"}


@posix_only
@pytest.mark.parametrize(
    ("presses", "seconds"), [pytest.param(1, 600, marks=pytest.mark.exhaustive), (2, 3)]
)
def test_teardown_is_bounded_and_a_second_ctrl_c_ends_it(project, presses, seconds):
    project.write("test_it.py", INTERRUPTED.replace("TEARDOWN_SECONDS", str(seconds)))
    process = project.start()
    for awaited, count in [("up*", 3), ("down*", 1)][:presses]:
        await_notes(project, process, awaited, count)
        process.send_signal(signal.SIGINT)
    assert project.finish(process).status == pytest.ExitCode.INTERRUPTED
    assert "slept" not in notes(project)
    assert ("kept" in notes(project)) == (presses == 1)


def test_each_start_gets_its_finish(project, start):
    project.write("conftest.py", HOOKS)
    project.write("test_it.py", RANKED + "\n@pytest.mark.ranks(2)\ndef test_bad(): assert False")
    run = project.run(start)
    assert list(run.outcomes().values()) == ["passed", "failed"]
    diaries = collections.defaultdict(list)
    for pid, is_rank, what in map(str.split, project.read("diary").splitlines()):
        diaries[is_rank, pid].append(what)
    ours, *theirs = (" ".join(diaries[key]) for key in sorted(diaries))
    assert ours == "configure start loop looped finish summary unconfigure cleanup"
    assert theirs == [ours.replace(" summary", "")] * 2
    assert "test_bad" in project.read(".pytest_cache/v/cache/lastfailed")


@pytest.mark.parametrize(
    "hook", ["configure", "sessionstart", "collection_modifyitems", "sessionfinish"]
)
def test_a_hook_that_raises_in_a_worker_shows_its_traceback(project, hook):
    project.write(
        "conftest.py",
        f"""
        import sys

        def pytest_{hook}():
            if sys.argv[0] == "pytest":
                raise OSError("only in a " + "worker")
        """,
    )
    project.write("test_it.py", RANKED)
    run = project.run()
    assert run.status == 1
    assert f"in pytest_{hook}" in run.output
    assert "OSError: only in a worker" in run.output


@posix_only
def test_a_removed_temp_folder_is_named_and_made_again(project, start):
    project.write(
        "test_it.py",
        """
        import shutil, time, pytest

        @pytest.mark.ranks(1)
        def test_before(): pass

        def test_removes_it_between():
            shutil.rmtree("base")

        @pytest.mark.ranks(1)
        def test_after(world):
            print("heard")

        @pytest.mark.xfail
        @pytest.mark.ranks(1)
        def test_removes_it_meanwhile():
            shutil.rmtree("base")
            time.sleep(600)
        """,
    )
    run = project.run(start, "--basetemp=base")
    assert list(run.outcomes().values()) == ["passed"] * 3 + ["failed"], run.output
    assert "heard" in run["test_after"].sections
    assert "was removed, and made again" in run.output
    assert "was removed while the test ran" in run["test_removes_it_meanwhile"].text


@posix_only
@pytest.mark.exhaustive
def test_a_temp_folder_with_no_room_is_named(project, start):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2**20, 2**20))"
    project.write("conftest.py", limit)
    project.write("test_it.py", RANKED)
    text = project.run(start, env={"PYTHONDONTWRITEBYTECODE": "1"})["test_it"].text
    assert f"cannot write to the temp folder {project.temp}" in text
    assert "File too large" in text
