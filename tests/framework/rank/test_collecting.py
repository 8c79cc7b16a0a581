"""A rank collects only the tests that it may run, and its fixtures live as if it had them all."""


def test_plain_tests_between_ranked_ones_end_only_the_fixtures_that_they_would(project):
    project.write(
        "conftest.py",
        """
        import pytest

        def noting(scope):
            def fixture():
                print(f"+{scope}", file=open("diary", "a"), flush=True)
                yield
                print(f"-{scope}", file=open("diary", "a"), flush=True)
            return pytest.fixture(fixture, scope=scope, name=f"of_{scope}")

        a, b, c = map(noting, ("session", "module", "class"))
        """,
    )
    ranked = "@pytest.mark.ranks(1)\n    def test_{}(self, of_session, of_module, of_class): pass"
    plain = "def test_plain(self): pass"
    first, second = ranked.format("first"), ranked.format("second")
    classes = {"TestA": (first, plain, second), "TestAB": (plain, first)}
    text = "".join(
        f"class {name}:\n    " + "\n    ".join(it) + "\n" for name, it in classes.items()
    )
    project.write("test_a.py", f"import pytest\n{text}")
    project.write("test_b.py", f"import pytest\nclass TestA:\n    {plain}\n    {first}")
    project.run().assert_all_passed()
    assert project.read("diary").split() == [
        *("+session", "+module", "+class", "-class", "+class", "-class", "-module"),
        *("+module", "+class", "-class", "-module", "-session"),
    ]


def test_a_kept_rank_imports_every_file_and_makes_only_the_selected_ranked_tests(project):
    project.write("test_other.py", "def test_other(): pass")
    project.write(
        "test_it.py",
        """
        import sys, pytest

        @pytest.mark.ranks(1)
        def test_left_out(): pass

        @pytest.mark.ranks(1)
        def test_it(request):
            assert "test_other" in sys.modules
            assert request.session.items == [request.node]
            assert request.config.made == ["test_it"]
        """,
    )
    project.write(
        "conftest.py",
        """
        def pytest_generate_tests(metafunc):
            vars(metafunc.config).setdefault("made", []).append(metafunc.function.__name__)
        """,
    )
    project.run("-k", "not left_out").assert_all_passed(2)


def test_a_fresh_rank_collects_only_what_it_runs(project):
    project.write("test_other.py", "def test_other(): pass")
    project.write(
        "test_it.py",
        """
        import sys, pytest

        def test_plain(): pass

        @pytest.mark.ranks(1, isolation="process")
        class TestIt:
            def test_first(self, request):
                assert request.session.items == [request.node]

            @pytest.mark.parametrize("text", ["a::b", "c"])
            def test_second(self, request, text):
                assert request.session.items == [request.node]
                assert "test_other" not in sys.modules
        """,
    )
    project.run().assert_all_passed(5)
