"""Fork servers hold torch, pytest and the packages of `c10d_preload`, and nothing of the user's."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a fork server")

HEAVY = """
import os, time

LOADED_IN, MOOD = os.getpid(), os.getenv("MOOD")
time.sleep(0.35)
"""
SUITE = """
    import os, pytest, conftest, heavy

    LOADED_IN = os.getpid()
    IS_PRELOADED = "PRELOADED" in os.environ
    pytestmark = pytest.mark.ranks(1, isolation="process")

    @pytest.mark.parametrize("again", range(2))
    def test_only_a_preloaded_package_is_older_than_the_rank(again):
        assert LOADED_IN == conftest.LOADED_IN == os.getpid()
        assert (heavy.LOADED_IN != os.getpid()) == IS_PRELOADED

    @pytest.mark.ranks(env={"MOOD": "good"})
    def test_it_sees_the_tests_variable():
        assert heavy.MOOD == "good"
"""


@pytest.fixture
def suite(project):
    (project.temp / "heavy.py").write_text(HEAVY)
    project.write("conftest.py", "import os; LOADED_IN = os.getpid()")
    project.write("test_it.py", SUITE)
    return project


def test_a_slow_import_is_suggested(suite):
    run = suite.run()
    run.assert_all_passed(3)
    assert run.output.count("add `c10d_preload = heavy` to the ini file") == 1


def test_a_package_is_preloaded(suite):
    suite.write("pytest.ini", "[pytest]\nc10d_preload = json, heavy\nfilterwarnings = error")
    run = suite.run(env={"PRELOADED": "1"})
    run.assert_all_passed(3)
    assert "c10d_preload" not in run.output


def test_a_package_that_is_missing_is_named(suite):
    run = suite.run("--c10d-preload=heavvy", "-x")
    assert run.status == 1
    assert "c10d_preload names 'heavvy', which cannot be imported" in run.output


def test_a_name_that_is_no_modules_is_refused(suite):
    run = suite.run("--c10d-preload=scikit-learn")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "'scikit-learn'; give the name by which it is imported" in run.output


@pytest.mark.exhaustive
def test_a_package_that_starts_a_thread_makes_ranks_spawn(suite):
    thread = "from threading import *; Thread(target=Event().wait, daemon=True, name='x').start()"
    (suite.temp / "threaded.py").write_text(thread)
    run = suite.run("--c10d-preload=threaded", "-k", "variable")
    run.assert_all_passed(1)
    assert "started by spawn, since fork is unsafe" in run.output
    assert "c10d_preload left 1 other thread(s) running (x)" in run.output


@pytest.mark.exhaustive
def test_the_package_of_a_plugin_can_be_preloaded(suite):
    run = suite.with_all_plugins().run("--c10d-preload=hypothesis", "-Werror", "-k", "variable")
    run.assert_all_passed(1)
