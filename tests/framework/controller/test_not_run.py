"""What did not run is not green."""

import pytest

RANKED_AND_PLAIN = """
    import pytest

    @pytest.mark.ranks(2)
    def test_ranked():
        assert False

    def test_plain(): pass
"""
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("more", [[], ["-k", "ranked"], ["-n", "1"]], ids=" ".join)
def test_a_typed_backend_that_cannot_run_fails_the_run(project, more):
    project.write("test_it.py", RANKED_AND_PLAIN)
    run = project.run("--c10d-backend", "nccl", "--c10d-report=r.json", *more, env=NO_GPU)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    lacks = ("this build of torch has no nccl", "nccl needs 1 GPU(s) (cuda), found 0")
    assert any(f"--c10d-backend nccl: {lack}" in run.output for lack in lacks), run.output
    assert project.read("r.json")["verdict"] == "incomplete"


def test_a_backend_of_the_ini_file_is_skipped(project):
    project.write("test_it.py", RANKED_AND_PLAIN)
    project.write("pytest.ini", "[pytest]\nc10d_backend = nccl")
    run = project.run(env=NO_GPU)
    assert (run.status, list(run.outcomes().values())) == (0, ["skipped", "passed"])


def test_check_keeps_its_own_status_for_a_backend_that_cannot_run(project):
    run = project.c10d_test("check", "nccl", "--only", "TestComm::test_zeros", env=NO_GPU)
    assert run.status == pytest.ExitCode.NO_TESTS_COLLECTED, run.output


GIVES_OBJECTS = """
    import sys, pytest

    class Fixtures:
        @pytest.fixture(autouse=True)
        def no_leak(self):
            yield

    class Hooks:
        def pytest_runtest_teardown(self): pass

    class Registers:
        def pytest_configure(self, config):
            config.pluginmanager.register(Fixtures())

    class Listens:
        def pytest_configure(self): pass
        def pytest_runtest_logreport(self): pass

    sys.exit(pytest.main(["-p", "recorder"], plugins=[globals()[sys.argv[1]]()]))
"""


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ("Fixtures", "Fixtures has fixtures"),
        ("Hooks", "Hooks has pytest_runtest_teardown"),
        ("Registers", "Fixtures has fixtures"),
        ("Listens", None),
    ],
)
def test_a_plugin_object_that_a_ranked_test_would_miss_is_named(project, given, told):
    project.write("main.py", GIVES_OBJECTS)
    project.write("test_it.py", RANKED_AND_PLAIN.replace("assert False", "pass"))
    run = project.finish(project.module("-m", "main", given))
    assert run["test_plain"].outcome == "passed"
    if told:
        assert (run.status, run["test_ranked"].when) == (1, "setup")
        assert f"cannot reach the ranks, and {told}." in run["test_ranked"].text
    else:
        run.assert_all_passed(2)
