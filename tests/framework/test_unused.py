"""Installed but unused, the plugin starts nothing and changes nothing."""

import re

import pytest

DIARY = """
    import os, psutil

    def pytest_sessionfinish():
        with open("diary", "a") as file:
            print(len(psutil.Process().children()), file=file)

    def pytest_configure():
        with open("diary", "a") as file:
            print("configure", file=file)
"""
NOTHING_RUNS_ON_RANKS = """
    import pytest
    from pytest_c10d import MultiProcessTestCase

    def test_plain():
        assert "pytest.mark.ranks"

    @pytest.mark.ranks(2)
    def test_deselected(): pass

    @pytest.mark.skip
    @pytest.mark.ranks(2)
    def test_skipped(): pass

    @pytest.mark.ranks(2, backend="mpi")
    def test_has_no_backend(): pass
"""


@pytest.mark.parametrize("more", [[], ["--c10d-adopt"]])
def test_no_process_starts_unless_a_test_uses_ranks(project, more):
    project.with_all_plugins()
    project.write("conftest.py", DIARY)
    project.write("test_it.py", NOTHING_RUNS_ON_RANKS)
    run = project.run("-k", "not deselected", *more)
    assert list(run.outcomes().values()) == ["passed", "skipped", "skipped"]
    assert project.read("diary").split() == ["configure", "0"]
    assert not list(project.temp.glob("pytest-of-*"))


def test_the_output_is_as_without_the_plugin(project):
    project.with_all_plugins()
    project.write("test_it.py", "def test_good(): pass\ndef test_bad(): assert False")

    def output(*args):
        text = project.run(*args).output
        return re.sub(r"plugins: .*|=+ .* in [\d.]+s.*", "", text)

    assert output() == output("-p", "no:pytest_c10d")


@pytest.mark.parametrize(
    "env",
    [
        pytest.param({"TORCHELASTIC_RUN_ID": "x"}, marks=pytest.mark.exhaustive),
        {"TORCHELASTIC_RUN_ID": "", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "many"},
    ],
)
def test_stray_variables_of_torchrun_do_no_harm(project, env):
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(2)\ndef test_it(): pass")
    project.run("--c10d-report=it.json", env=env).assert_all_passed(1)
    assert project.read("it.json")["verdict"] == "passed"


def test_it_loads_few_of_its_modules(project):
    project.write(
        "test_it.py",
        """
        import sys

        def test_it():
            ours = [name for name in sys.modules if name.partition(".")[0] == "pytest_c10d"]
            assert 1 < len(ours) <= 30, ours
        """,
    )
    run = project.finish(project.with_all_plugins().python("-m", "pytest"))
    assert run.status == 0, run.output
