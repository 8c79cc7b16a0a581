"""pytest's process and its ranks agree on what a test is, and on how Python runs it."""

import pytest

FROM_A_SET = """
    import pytest

    class Opaque:
        __slots__ = ("name",)

    def opaque(name):
        value = Opaque()
        value.name = name
        return value

    NAMES = {"adam", "sgd", "lion", "lamb", "muon"}
    pytestmark = pytest.mark.ranks(2)

    def only_lion(make):
        skip = lambda name: pytest.mark.skipif(name != "lion", reason="no lion")
        params = [pytest.param(make(name), marks=skip(name)) for name in NAMES]
        return pytest.mark.parametrize("value", params)

    @only_lion(lambda name: {"name": name})
    def test_plain(value):
        raise KeyError(value["name"])

    @only_lion(opaque)
    def test_opaque(value):
        raise KeyError(value.name)

    @only_lion(lambda name: [name, __import__("os").getpid()])
    def test_unstable(value):
        raise KeyError(value[0])
"""
# Ranks get this seed, and the controller another.
OTHER_SEED = """
    import os

    os.environ["PYTHONHASHSEED"] = "0"
"""
SUBCLASSES = """
    import pytest
    from pytest_c10d import NCCL, MultiProcessTestCase

    @pytest.mark.ranks(2, backend="gloo")
    class TestBase:
        def test_it(self): pass

    @pytest.mark.ranks(3)
    class TestThree(TestBase): pass

    @pytest.mark.ranks(backend="nccl")
    class TestNccl(TestThree): pass

    class TestAttribute(TestBase):
        backend = NCCL

    class TestCase(TestBase, MultiProcessTestCase): pass

    class TestLargerCase(TestCase):
        world_size = 4
"""


@pytest.mark.exhaustive
def test_parameters_from_a_set_keep_their_marks(project, start):
    project.write("test_it.py", FROM_A_SET)
    project.write("conftest.py", OTHER_SEED)
    run = project.run(start, env={"PYTHONHASHSEED": "1"})
    failed = {n.partition("[")[0]: r.text for n, r in run.results.items() if r.outcome == "failed"}
    assert list(run.outcomes().values()).count("skipped") == 12
    assert "KeyError: 'lion'" in failed["test_plain"]
    assert "KeyError: 'lion'" in failed["test_opaque"]
    assert "KeyError: 'lion'" in failed["test_unstable"]


def test_the_most_derived_class_wins(project):
    project.write("test_it.py", SUBCLASSES)
    listed = project.run("--collect-only", "-q").output.splitlines()
    assert [line.partition("::")[2] for line in listed[:4]] == [
        "TestBase::test_it[gloo-2]",
        "TestThree::test_it[gloo-3]",
        "TestNccl::test_it[nccl-3]",
        "TestAttribute::test_it[nccl-2]",
    ]
    listed = project.run("--collect-only", "-q", "-k", "gloo-4").output.splitlines()
    assert listed[:2] == ["test_it.py::TestLargerCase::test_it", ""]


@pytest.mark.exhaustive
def test_interpreter_flags_and_a_random_hash_seed_reach_the_ranks(project, start):
    project.write(
        "test_it.py",
        """
        import os, sys, pytest

        @pytest.mark.ranks(1)
        def test_it():
            flags = (sys.flags.bytes_warning, sys.flags.optimize, sys._xoptions.get("mine"))
            if flags != (2, 1, "1") or os.environ["PYTHONHASHSEED"] != "random":
                pytest.fail(str(flags))
        """,
    )
    flags = ("-bb", "-O", "-Xmine=1")
    project.run(start, runner=flags, env={"PYTHONHASHSEED": "random"}).assert_all_passed(1)


def test_a_backends_setup_reaches_no_other(project):
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_c10d import Backend

        CALLS, LEVELS = [], ("group", "none")
        PATCHED = Backend("patched", backend="gloo", setup=lambda: CALLS.append(1))

        @pytest.mark.ranks(1, backend=[PATCHED, Backend("clean", backend="gloo")])
        @pytest.mark.parametrize(
            "level", [pytest.param(it, marks=pytest.mark.ranks(isolation=it)) for it in LEVELS]
        )
        def test_it(world, level):
            assert len(CALLS) == (world.backend is PATCHED)
        """,
    )
    project.run().assert_all_passed(4)


def test_the_runner_calls_nothing_that_a_test_has_mocked(project, start):
    project.with_all_plugins().add("mocks").run(start).assert_all_passed(5)
