"""How ranks and their fork servers are started."""

import sys

import pytest

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")


@needs_fork
def test_threads_at_import_do_no_harm(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch

        torch.set_num_threads(2)
        BIG = torch.ones(2000, 2000).mul(2).sum()

        @pytest.mark.ranks(2)
        def test_it():
            assert torch.ones(2000, 2000).mul(2).sum() == BIG
        """,
    )
    run = project.run()
    run.assert_all_passed(1)
    assert "started by spawn" not in run.output


@needs_fork
@pytest.mark.exhaustive
def test_variables_that_are_read_at_the_start_get_servers_of_their_own(project):
    project.write("sub/conftest.py", "import os; os.environ['OMP_NUM_THREADS'] = '2'")
    project.write(
        "sub/test_it.py",
        """
        import sys, pytest, torch

        @pytest.mark.ranks(1, env={"PYTHONINTMAXSTRDIGITS": "5000", "MKL_NUM_THREADS": "2"})
        def test_it():
            assert (sys.get_int_max_str_digits(), torch.get_num_threads()) == (5000, 2)
        """,
    )
    project.run().assert_all_passed(1)


@pytest.mark.exhaustive
def test_starting_does_not_count_against_the_deadline(project, start):
    project.write(
        "test_it.py",
        """
        import time, pytest

        time.sleep(3)

        @pytest.mark.ranks(2, timeout=2)
        def test_it(): pass
        """,
    )
    project.run(start).assert_all_passed(1)


@needs_fork
@pytest.mark.exhaustive
def test_a_lost_server_fails_one_test_and_is_restarted(project):
    project.write(
        "conftest.py",
        """
        import os

        def pytest_configure(config):
            if config.pluginmanager.has_plugin("c10d-worker") and not os.path.exists("died"):
                open("died", "w").close()
                print("dying words")
                os._exit(9)
        """,
    )
    project.write(
        "test_it.py",
        """
        import os, signal, time, pytest

        pytestmark = pytest.mark.ranks(2)

        def test_first(): pass
        def test_second(): pass

        def test_kills_it(world):
            if world.rank == 0:
                os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)

        def test_last(): pass
        """,
    )
    run = project.run()
    assert list(run.outcomes().values()) == ["failed", "passed", "failed", "passed"], run.output
    assert "exited with code 9" in run["test_first"].text
    assert "dying words" in run["test_first"].text
    assert "server that ranks are forked from was killed by SIGKILL" in run["test_kills_it"].text
