"""A test with no fixture runs in one step. It must end as it does in three."""

import pytest

# The fixture makes each of these take all three steps, and changes nothing else.
CASES = """
    import logging, os, warnings, pytest, torch, torch.distributed as dist

    pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures({fixtures})]
    IS_A_RANK = os.environ.get("PYTEST_XDIST_WORKER") is not None

    @pytest.fixture
    def nothing(): pass

    def test_first(): pass

    @pytest.mark.parametrize("number", [1, 2])
    def test_gets_its_values(world, number):
        assert world.rank == dist.get_rank()
        assert os.environ["PYTEST_CURRENT_TEST"].endswith(f"-{{number}}] (call)")

    def test_prints_and_warns(world):
        print("printed")
        logging.getLogger().warning("logged")
        warnings.warn("warned in {name}")

    def test_fails_on_one(world):
        assert world.rank == 0

    def test_between(): pass

    def test_leaves_a_call(world):
        world.rank or dist.all_reduce(torch.ones(1), async_op=True)

    def test_between_again(): pass

    @pytest.mark.skipif(IS_A_RANK, reason="only there")
    def test_skipped_in_ranks():
        raise AssertionError

    @pytest.mark.xfail(strict=True)
    def test_passes_against_its_mark(): pass

    @pytest.mark.xfail
    def test_may_pass(): pass

    @pytest.mark.filterwarnings("error")
    def test_finalizer_raises():
        type("Raising", (), dict(__del__=lambda _: 1 / 0))()

    def test_last(): pass
"""
OUTCOMES = {
    "test_first[gloo-2]": "passed",
    "test_gets_its_values[gloo-2-1]": "passed",
    "test_gets_its_values[gloo-2-2]": "passed",
    "test_prints_and_warns[gloo-2]": "passed",
    "test_fails_on_one[gloo-2]": "failed",
    "test_between[gloo-2]": "passed",
    "test_leaves_a_call[gloo-2]": "failed",
    "test_between_again[gloo-2]": "passed",
    "test_skipped_in_ranks[gloo-2]": "skipped",
    "test_passes_against_its_mark[gloo-2]": "failed",
    "test_may_pass[gloo-2]": "xpassed",
    "test_finalizer_raises[gloo-2]": "failed",
    "test_last[gloo-2]": "passed",
}
# Each ends rank 0's call first, and then sees whether its teardown waits for rank 1.
IN_STEP = """
    import os, time, pytest, torch.distributed as dist

    pytestmark = pytest.mark.ranks(2)

    def check(name):
        assert os.path.exists(f"{name}.done"), "torn down before the peer's call had ended"
        open(f"{name}.checked", "w").close()

    def run(name):
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(0.2)
            open(f"{name}.done", "w").close()

    @pytest.fixture
    def own():
        yield
        check("fixture")

    @pytest.fixture(scope="class")
    def wide():
        yield
        assert "test_tears_it_down" in os.environ["PYTEST_CURRENT_TEST"]
        check("wide")

    if os.environ.get("PYTEST_XDIST_WORKER"):
        @pytest.fixture
        def only_in_ranks():
            yield
            check("only_in_ranks")

    def test_first(): pass

    def test_request(request):
        request.addfinalizer(lambda: check("request"))
        run("request")

    @pytest.mark.usefixtures(*["only_in_ranks"] * ("only_in_ranks" in globals()))
    def test_only_in_ranks():
        run("only_in_ranks")

    def test_fixture(own):
        run("fixture")

    def test_last(): pass

    class TestWide:
        def test_sets_it_up(self, wide): pass

        def test_tears_it_down(self):
            run("wide")
"""
HOOK = """
    import pytest_c10d

    def pytest_runtest_{name}(item):
        if pytest_c10d.is_rank(item.config):
            open("{name}.checked", "a").write("x")
"""
HOOKED = """
    import pytest

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("number", range(3))
    def test_{name}(number): pass
"""


@pytest.mark.parametrize(
    "isolation", [pytest.param("process", marks=pytest.mark.exhaustive), "none"]
)
@pytest.mark.parametrize("fixtures", ["", pytest.param("'nothing'", marks=pytest.mark.exhaustive)])
def test_outcomes(project, isolation, fixtures):
    project.write("test_it.py", CASES.format(fixtures=fixtures, name="a rank"))
    run = project.run(f"--c10d-isolation={isolation}")
    assert run.outcomes() == OUTCOMES, run.output
    assert {result.when for result in run.results.values()} <= {"call", "setup"}
    assert "printed" in run["test_prints_and_warns"].sections
    assert "logged" in run["test_prints_and_warns"].sections
    assert "test_prints_and_warns[gloo-2]\n" in run.output.partition("warned in a rank")[0]


def test_whatever_has_a_teardown_waits_for_all_ranks(project):
    project.write("test_it.py", IN_STEP)
    calls_for_a_test = {"setup": 1, "teardown": 1, "makereport": 3}
    for name in calls_for_a_test:
        project.write(f"{name}/conftest.py", HOOK.format(name=name))
        project.write(f"{name}/test_{name}.py", HOOKED.format(name=name))
    project.run("--c10d-isolation=none").assert_all_passed(16)
    checked = {path.stem for path in project.folder.glob("*.checked")}
    assert checked == {"fixture", "request", "wide", "only_in_ranks", *calls_for_a_test}
    for name, count in calls_for_a_test.items():
        assert project.read(f"{name}.checked") == "x" * 6 * count
