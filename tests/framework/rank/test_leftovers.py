"""What a test leaves behind in its ranks fails that test, and reaches no other."""

import sys

import pytest


@pytest.fixture(scope="module")
def run(new_project, start):
    errors = ("UnraisableException", "UnhandledThreadException")
    filters = [f"-Werror::pytest.Pytest{name}Warning" for name in errors]
    return new_project().add("leftovers").run(start, *filters)


def test_what_is_right_passes(run):
    right = {name: result for name, result in run.results.items() if "_passed_" in name}
    assert len(right) == 11
    assert {name: result.text for name, result in right.items() if result.text} == {}


@pytest.mark.parametrize("call", ["all_reduce", "isend", "irecv", "C++"])
def test_an_unmatched_call_fails_its_own_test(run, call):
    result = run[f"test_unmatched[gloo-2-{call}]"]
    assert (result.outcome, result.when) == ("failed", "call")
    named = "all_reduce (a functional collective)" if call == "C++" else call
    assert result.text.startswith(f"unmatched call: rank 0 issued {named}, which rank 1 never")


def test_kept_ranks_of_different_ages_are_still_compared(run):
    assert "which rank 3 never matched" in run["test_unmatched_among_ranks_of_different_ages"].text


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("test_cycle", "ValueError: in a finalizer"),
        ("test_thread_crashes", "rank 0 exited with code 9"),
        ("test_thread_never_ends", "forgotten()"),
    ],
)
def test_the_end_of_a_process_counts(run, name, told):
    if name == "test_cycle" and pytest.version_tuple < (8, 4):
        pytest.skip("this pytest does not look for them at its own end either")
    assert run[name].outcome == "failed"
    assert told in run[name].text


@pytest.mark.parametrize(
    "followed_by",
    ["def test_next(): pass", pytest.param("def helper(): pass", marks=pytest.mark.exhaustive)],
)
def test_a_kept_rank_that_dies_between_tests_fails_the_run(project, followed_by):
    project.write(
        "test_it.py",
        f"""
        import pathlib, psutil, pytest

        @pytest.mark.ranks(2, isolation="group")
        def test_last_one(world):
            pathlib.Path(f"pid{{world.rank}}").write_text(str(psutil.Process().pid))

        @pytest.mark.xfail
        def test_plain():
            rank = psutil.Process(int(pathlib.Path("pid1").read_text()))
            parent = rank.parent()
            rank.kill()
            while rank in parent.children():
                pass

        @pytest.mark.ranks(2, isolation="group")
        {followed_by}
        """,
    )
    run = project.run()
    assert run.status == 1
    how = "exited" if sys.platform == "win32" else "was killed by SIGKILL"
    assert f"A kept rank died between tests: rank 1 {how}" in run.output
    assert "The last test that it ran was test_it.py::test_last_one[gloo-2]" in run.output
    assert "1 error" in run.output
    assert " failed" not in run.output


def test_the_rest_of_a_pool_is_heard_when_a_smaller_test_ends_it(project):
    project.write(
        "test_it.py",
        """
        import pytest

        pytestmark = pytest.mark.ranks(isolation="group")

        @pytest.fixture(scope="session")
        def spoilt():
            import torch.distributed as dist
            rank = dist.get_rank()
            yield
            assert rank < 2, "only in the third"

        @pytest.mark.ranks(3)
        def test_large(spoilt): pass

        @pytest.mark.ranks(2)
        def test_small(): pytest.xfail()
        """,
    )
    run = project.run()
    assert run.status == 1
    assert "did not end well: rank 2: AssertionError: only in the third" in run.output


@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's exit handlers")
@pytest.mark.exhaustive
def test_a_spawned_rank_runs_its_destructors(project):
    project.write(
        "test_it.py",
        """
        import ctypes, os, sys, pytest

        pytestmark = pytest.mark.ranks(1, isolation="process")

        def test_static():
            libc = ctypes.CDLL(None)
            libc.__cxa_atexit(libc.abort, None, None)

        class Engine:
            def __del__(self, abort=os.abort):
                abort()

        def test_global():
            sys.engine = Engine()
        """,
    )
    run = project.run("--c10d-start=spawn")
    for name in ("test_static", "test_global"):
        assert "rank 0 was killed by SIGABRT while destroying its groups and end" in run[name].text
