"""A `ranks` mark on a parameter is the closest of all."""

TESTS = """
    import pytest

    ranks = pytest.mark.ranks

    @pytest.mark.parametrize("n", [pytest.param(3, marks=ranks(3)), None])
    def test_alone(request, n):
        assert n is None or request.getfixturevalue("world").size == n

    @ranks(1, 2)
    @pytest.mark.parametrize("n", [None, pytest.param(3, marks=ranks(3))])
    def test_overrides(world, n):
        assert n in (None, world.size)

    @pytest.fixture(params=[pytest.param("both", marks=ranks(1, 2))])
    def of_a_fixture(): pass

    @ranks(3)
    def test_several(of_a_fixture): pass

    @ranks(1, 2)
    @pytest.mark.parametrize("n", [pytest.param(0, marks=ranks(timeout=50))])
    def test_keywords_only(n): pass
"""


def test_each_case_runs_once_on_its_own_size(project):
    project.write("test_it.py", TESTS)
    run = project.run()
    assert list(run.results) == [
        *("test_alone[gloo-3-3]", "test_alone[None]"),
        *("test_overrides[gloo-1-None]", "test_overrides[gloo-3-3]", "test_overrides[gloo-2-None]"),
        *("test_several[both-gloo-1]", "test_several[both-gloo-2]"),
        *("test_keywords_only[gloo-1-0]", "test_keywords_only[gloo-2-0]"),
    ]
    run.assert_all_passed()
