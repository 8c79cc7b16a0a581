"""Ranks differ where those of a real launch do, and start and end as those do."""

import bz2
import gzip
import importlib
import sys

import pytest

from pytest_c10d.early import import_hooks

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="adoption is tried on Linux only")
READS_AS_IT_LOADS = """
    import os, pytest

    RANK, FUSED = os.environ.get("RANK"), os.environ.copy().get("FUSED")
    FOLDERS = os.get_exec_path()

    @pytest.mark.ranks(1, env={"FUSED": "1"})
    def test_own_variable():
        assert FUSED == "1"

    @pytest.mark.ranks(1)
    def test_without_it():
        assert FUSED is None

    @pytest.mark.ranks(2, torchrun_env=True)
    def test_rank(world):
        assert RANK == str(world.rank)
"""
SETS_IT_IN_SETUP = """
    import os
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    FUSED, LOADED_IN = os.getenv("FUSED"), os.getpid()

    class TestHarness(MultiProcessTestCase):
        world_size = 1

        def setUp(self):
            super().setUp()
            os.environ["FUSED"] = self._testMethodName
            self._spawn_processes()

        def test_one(self):
            assert (FUSED, LOADED_IN) == ("test_one", os.getpid())

        def test_two(self):
            assert (FUSED, LOADED_IN) == ("test_two", os.getpid())
"""


def assert_as_their_names_say(run, count):
    wanted = {
        name: "passed" if name.startswith("test_passes") else "failed" for name in run.results
    }
    assert (len(wanted), run.outcomes()) == (count, wanted), run.output


def seeded_values(project):
    return [project.read(name) for name in ("drawn.json", "launched1.json")]


@pytest.fixture(
    scope="module", params=["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)]
)
def ranked(new_project, request):
    if sys.platform != "linux" and request.param == "fork":
        pytest.skip("needs fork")
    project = new_project().add("separate")
    options = (f"--c10d-start={request.param}", "--c10d-isolation=process")
    return project, project.run(*options), options


@pytest.fixture(scope="module")
def programs(new_project):
    return new_project().add("whole_programs").run("--c10d-adopt")


def test_ranked_tests(ranked):
    assert_as_their_names_say(ranked[1], 20)


def test_the_failures_of_ranked_tests_name_their_causes(ranked):
    run = ranked[1]
    assert "mismatch in the size of all_reduce" in run["test_fails_in_the_order_of_a_set"].text
    assert "'locked'" in run["test_fails_for_a_parameter_that_cannot_be_sent"].text


def test_a_ranked_test_loses_nothing_that_plain_pytest_keeps(ranked):
    project = ranked[0]
    assert [project.read(name).strip() for name in ("logged", "plain", "finalized")] == ["kept"] * 3
    assert gzip.decompress((project.folder / "packed").read_bytes()) == b"kept"
    packed_twice = (project.folder / "packed twice").read_bytes()
    assert gzip.decompress(bz2.decompress(packed_twice)) == b"kept"


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_values_repeat_from_the_seed_whichever_tests_run(ranked, project, seed):
    chosen = "values_that_differ or each_launch and 1"
    project.add("separate").run(*ranked[2], f"--c10d-seed={seed}", "-k", chosen).assert_all_passed(
        2
    )
    pairs = zip(seeded_values(project), seeded_values(ranked[0]), strict=True)
    assert [again == first for again, first in pairs] == [seed == 0] * 2


@pytest.mark.exhaustive
def test_the_users_hash_seed_is_kept(project):
    project.add("separate")
    run = project.run("-k", "order_of_a_set", env={"PYTHONHASHSEED": "5"})
    run.assert_all_passed(2)


@linux_only
@pytest.mark.exhaustive
def test_scripts_and_adopted_processes(programs):
    assert_as_their_names_say(programs, 23)


@linux_only
def test_the_failures_of_programs_name_their_causes(programs):
    assert (
        "still has the stale keys" in programs["test_fails_at_the_stale_keys_of_a_second_init"].text
    )
    for kind in ("script", "spawn"):
        assert "SIGABRT" in programs[f"test_fails_for_an_abort_at_exit[{kind}]"].text


def test_variables_come_before_modules(project):
    project.write("test_it.py", READS_AS_IT_LOADS)
    project.run().assert_all_passed(3)


@linux_only
@pytest.mark.exhaustive
def test_variables_come_before_the_modules_of_an_adopted_class(project):
    project.write("test_it.py", SETS_IT_IN_SETUP)
    project.run("--c10d-adopt").assert_all_passed(2)


@pytest.mark.exhaustive
def test_pytest_randomly_leaves_values_drawn_at_load_different(project):
    pytest.importorskip("pytest_randomly")
    project.write(
        "test_it.py",
        """
        import random, numpy, pytest, torch.distributed as dist

        DRAWN = random.random(), numpy.random.rand()

        @pytest.mark.ranks(2)
        def test_it():
            dist.all_gather_object(seen := [None, None], DRAWN)
            assert not set(seen[0]) & set(seen[1])
        """,
    )
    project.with_all_plugins().run(shuffle=True).assert_all_passed(1)


@linux_only
@pytest.mark.exhaustive
def test_an_adopted_process_has_torch_as_python_loads_it(project):
    project.write(
        "test_it.py",
        """
        import torch
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        class TestHarness(MultiProcessTestCase):
            world_size = 1

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_it(self):
                assert type(torch.__loader__).__name__ == "SourceFileLoader"
        """,
    )
    project.with_cold_servers().run("--c10d-adopt").assert_all_passed(1)


def test_a_module_that_pytest_rewrites_is_still_seen_to_load(tmp_path, monkeypatch):
    """As torch and NumPy are under `python_files = *.py`. The two share pytest's loader."""
    (tmp_path / "test_outer.py").write_text("import test_inner\nLOADED = True")
    (tmp_path / "test_inner.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    pytests, seen = sys.meta_path.copy(), []
    monkeypatch.setattr(sys, "meta_path", [])
    import_hooks.when_imported("test_outer", lambda module: seen.append(module.LOADED))
    sys.meta_path[:0] = pytests
    import_hooks.come_first()
    loader = importlib.import_module("test_outer").__loader__
    del sys.modules["test_outer"], sys.modules["test_inner"], loader.exec_module
    assert seen == [True]
