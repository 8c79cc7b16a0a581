import pytest

SUITE = """
    import filelock, os, socket, threading, pytest
    from pytest_c10d import is_rank, shared_fixture

    def log(config, what):
        with filelock.FileLock("lock"), open(config.rootpath / "events", "a") as file:
            file.write(f"{'rank' if is_rank(config) else 'pytest'}: {what}\\n")

    @pytest.fixture(scope="session")
    def ingredient(pytestconfig):
        log(pytestconfig, "ingredient")
        return 20

    @shared_fixture(scope="session")
    def corpus(ingredient, pytestconfig):
        log(pytestconfig, "corpus")
        yield lambda: ingredient + 1
        log(pytestconfig, "corpus ends")

    @shared_fixture
    def port(pytestconfig):
        with socket.create_server(("127.0.0.1", 0)) as server:
            yield server.getsockname()[1]
        log(pytestconfig, "server ends")

    @pytest.fixture
    def client(port, pytestconfig):
        yield port
        socket.create_connection(("127.0.0.1", port)).close()
        log(pytestconfig, "client ends")

    @pytest.fixture(scope="module", params=[1, 2])
    def number(request):
        return request.param

    @shared_fixture(scope="module")
    def doubled(number):
        return 2 * number

    @shared_fixture()
    def lock():
        return threading.Lock()

    @pytest.fixture
    def rank(world):
        return world.rank

    @shared_fixture(scope="session")
    def nosy(rank):
        pass

    @shared_fixture
    def broken():
        raise KeyError("in the fixture")

    @pytest.mark.ranks(2)
    class TestIt:
        def test_first(self, corpus, client):
            assert corpus() == 21

        def test_second(self, corpus):
            assert corpus() == 21

        def test_follows_its_parameter(self, doubled, request):
            assert doubled == 2 * request.node.callspec.params["number"]

        def test_lock(self, lock): pass
        def test_nosy(self, nosy): pass
        def test_broken(self, broken): pass

        def test_late(self, request):
            request.getfixturevalue("broken")

    def test_plain(corpus):
        assert corpus() == 21
"""


@pytest.fixture(scope="module")
def project(new_project):
    return new_project()


@pytest.fixture(scope="module")
def run(project, start):
    project.write("test_it.py", SUITE)
    project.write("events", "")
    return project.run(start)


def test_it_runs_once_and_outlasts_the_ranks_fixtures(project, run):
    passed = [name for name, outcome in run.outcomes().items() if outcome == "passed"]
    assert len(passed) == 5, run.output
    assert project.read("events").splitlines() == [
        *("pytest: ingredient", "pytest: corpus", "rank: client ends", "rank: client ends"),
        *("pytest: server ends", "pytest: corpus ends"),
    ]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("test_lock", "'lock', of type _thread.lock, could not be sent to the ranks"),
        (
            "test_nosy",
            "'nosy': a shared fixture runs outside the ranks, so it cannot use the world",
        ),
        ("test_broken", "KeyError: 'in the fixture'"),
        ("test_late", "'broken' must be known before the ranks start"),
    ],
)
def test_misuse_is_named(run, name, wanted):
    assert wanted in run[name].text
