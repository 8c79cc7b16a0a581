"""The template imports ahead what ranks have needed, unless that would change a test."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a template")

LOADED_IN = "import os; LOADED_IN = os.getpid()"
PACKAGES = {
    "plain": "",
    "threaded": "from threading import *; Thread(target=Event().wait, daemon=True).start()",
    "opener": "kept = open(__file__)",
    "crasher": "import os, sys\nif 'PYTEST_CURRENT_TEST' not in os.environ: os.abort()",
    "ranked": "import os; RANK = os.environ.get('RANK')",
    "moody": "import os; MOOD = os.getenv('MOOD')",
    "after_them": "",
    "of_a_failure": "",
}
SUITE = """
    import importlib, os, sys, pytest
    from pytest_c10d import Backend
    from pytest_c10d.rank import preloaded

    def check(name, is_ahead):
        assert name not in sys.modules
        module = importlib.import_module(name)
        assert (module.LOADED_IN != os.getpid()) == is_ahead
        return module

    @pytest.mark.ranks(1, isolation="none")
    def test_kept_before(): os.environ["KEPT"] = "yes"

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("again", [False, True])
    @pytest.mark.parametrize("name", ["plain", "threaded", "opener", "crasher", "ranked", "own"])
    def test_twice(world, name, again):
        if world.rank == 1:
            check(name, again and name == "plain")

    @pytest.mark.ranks(1)
    @pytest.mark.parametrize("again", [False, True])
    def test_learnt(again):
        assert check("moody", again).MOOD is None

    @pytest.mark.ranks(1, env={"MOOD": "good"})
    @pytest.mark.parametrize("again", [False, True])
    def test_with_its_variable(again):
        assert check("moody", False).MOOD == "good"

    @pytest.mark.ranks(1)
    def test_with_a_variable_set_in_the_rank(monkeypatch):
        monkeypatch.setenv("MOOD", "late")
        assert check("moody", False).MOOD == "late"

    @pytest.mark.ranks(1, backend=Backend("gloo", setup=lambda: __import__("after_them")))
    def test_setup(): pass

    @pytest.mark.ranks(1)
    def test_after_setup(): check("after_them", False)

    @pytest.mark.ranks(1)
    @pytest.mark.xfail(raises=KeyError)
    def test_fails():
        import torch.distributed.algorithms.model_averaging.utils, of_a_failure
        raise KeyError

    @pytest.mark.ranks(1)
    def test_after_a_failure():
        check("of_a_failure", False)
        assert "torch.distributed.algorithms.model_averaging.utils" in preloaded.known

    @pytest.mark.ranks(1, isolation="none")
    def test_kept_after(): assert os.environ["KEPT"]
"""


def test_what_is_learnt(project):
    site = project.temp / "base" / f"lib/python3.{sys.version_info.minor}/site-packages"
    site.mkdir(parents=True)
    for name, text in PACKAGES.items():
        (site / f"{name}.py").write_text(f"{LOADED_IN}\n{text}")
    project.write("own.py", LOADED_IN)
    project.write("test_it.py", SUITE)
    path = f"{site}:{project.environment()['PYTHONPATH']}"
    run = project.run(env={"PYTHONUSERBASE": str(project.temp / "base"), "PYTHONPATH": path})
    assert run.results.pop("test_fails[gloo-1]").outcome != "failed"
    run.assert_all_passed(22)
    assert "spawn" not in run.output
