"""A session's hooks act once, and go by all that the tests have gathered."""

import pytest

from pytest_c10d.session_state.finish_hooks import FinishHook

GUARDED = """
    import os, pathlib, pytest, xdist

    def note(what):
        with open("diary", "a") as file:
            print(what, file=file)

    def pytest_configure(config):
        if hasattr(config, "workerinput"):
            config.shared = config.workerinput["shared"]
        else:
            config.shared = "made once"
            note("configure")

    def pytest_configure_node(node):
        node.workerinput["shared"] = node.config.shared

    def pytest_sessionstart(session):
        if not xdist.is_xdist_worker(session):
            note("start")

    def pytest_sessionfinish():
        if "PYTEST_XDIST_WORKER" not in os.environ:
            note("finish")
"""
USES_WHAT_IS_SHARED = """
    import os, pytest

    @pytest.mark.ranks(2)
    def test_it(pytestconfig):
        assert pytestconfig.shared == "made once"

    def test_a_launch_has_the_callers_variables(run_ranks):
        name = "PYTEST_XDIST_WORKER"
        assert run_ranks(1, lambda world: os.environ.get(name)) == [os.environ.get(name)]
"""


@pytest.mark.parametrize(
    "more", [[], pytest.param(["-n", "1"], marks=pytest.mark.exhaustive)], ids=["alone", "xdist"]
)
def test_a_hook_that_is_guarded_for_xdist_acts_once(project, start, more):
    project.write("conftest.py", GUARDED)
    project.write("test_it.py", USES_WHAT_IS_SHARED)
    project.run(start, *more).assert_all_passed(2)
    assert project.read("diary").split() == ["configure", "start", "finish"]


GATHERS = """
    import collections, json, pathlib, pytest
    import helpers

    LEAKS, COUNTS, HAS_FAILED, KEY = [], collections.Counter(), False, pytest.StashKey()
    UNUSED = {path.name for path in pathlib.Path().glob("*.golden")}

    class Plugin:
        def __init__(self):
            self.seen, self.outcomes = {}, []

        def pytest_runtest_call(self, item):
            self.seen[item.name] = "called"

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(self):
            report = yield
            self.outcomes.append(report)
            return report

        def pytest_sessionfinish(self):
            told = [self.seen, [report.when for report in self.outcomes]]
            pathlib.Path("plugin.json").write_text(json.dumps(told))

    def pytest_configure(config):
        config.pluginmanager.register(Plugin())

    @pytest.fixture
    def gather(request):
        def gather(what):
            global HAS_FAILED
            HAS_FAILED = True
            LEAKS.append(what)
            COUNTS["calls"] += 1
            UNUSED.discard(f"{what}.golden")
            helpers.Tracker.names.add(what)
            request.config.stash.setdefault(KEY, []).append(what)
            vars(request.config).setdefault("mine", {})[what] = len(what)
        return gather

    def remove_unused():
        for name in UNUSED:
            pathlib.Path(name).unlink()

    def pytest_sessionfinish(session):
        remove_unused()
        config = session.config
        told = [LEAKS, COUNTS, HAS_FAILED, sorted(helpers.Tracker.names), config.stash[KEY]]
        pathlib.Path("told.json").write_text(json.dumps([*told, getattr(config, "mine")]))
        session.exitstatus = 7 if LEAKS else 0
"""
GATHERING_TESTS = """
    import pytest

    @pytest.mark.ranks(2)
    def test_alike(gather):
        gather("a")

    def test_plain(gather):
        gather("bb")

    @pytest.mark.ranks(2)
    def test_one_rank(gather, world):
        if world.rank == 1:
            gather("ccc")
"""


def test_a_hook_gets_what_it_would_have_got_from_one_process(project, start):
    project.write("conftest.py", GATHERS)
    project.write("helpers.py", "class Tracker:\n    names = set()")
    project.write("test_it.py", GATHERING_TESTS)
    for name in ("a", "bb", "ccc", "stale"):
        project.write(f"{name}.golden", "")
    run = project.run(start)
    assert (run.status, set(run.outcomes().values())) == (7, {"passed"}), run.output
    names = ["a", "bb", "ccc"]
    lengths = {"a": 1, "bb": 2, "ccc": 3}
    assert project.read("told.json") == [names, {"calls": 3}, True, names, names, lengths]
    assert sorted(path.stem for path in project.folder.glob("*.golden")) == names
    assert project.read("plugin.json") == [
        dict.fromkeys(run.results, "called"),
        ["setup", "call", "teardown"] * 3,
    ]


@pytest.mark.parametrize(
    ("value", "told"),
    [
        ("threading.Lock()", "what a rank put there cannot be sent (TypeError: cannot pickle"),
        pytest.param("world.rank + 0.5", "which one rank set to", marks=pytest.mark.exhaustive),
    ],
)
def test_a_hook_that_cannot_have_it_all_is_refused_before_it_does_harm(project, value, told):
    project.write(
        "conftest.py",
        f"""
        import os, threading, pytest

        USED = {{}}

        @pytest.fixture
        def golden(world):
            USED["golden"] = {value}

        def pytest_sessionfinish():
            if "golden" not in USED:
                os.unlink("golden")
        """,
    )
    project.write("golden", "")
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(2)\ndef test_it(golden): pass")
    run = project.run()
    assert run.status == 1
    assert "pytest_sessionfinish of conftest.py reads conftest.py > USED > golden" in run.output
    assert told in run["test_it"].text
    assert (project.folder / "golden").exists()


SNAPSHOTS = """
    import pytest

    def test_plain(snapshot):
        assert snapshot == 1

    @pytest.mark.ranks(2)
    def test_ranked(snapshot, world):
        assert snapshot == 2
        assert snapshot(name=f"rank {world.rank}") == world.rank
"""


@pytest.mark.exhaustive
def test_syrupy_writes_keeps_and_prunes_the_snapshots_of_ranked_tests(project):
    project.with_all_plugins()
    project.write("test_it.py", SNAPSHOTS + "\n    def test_gone(snapshot): assert snapshot == 3")
    project.run("--snapshot-update").assert_all_passed(3)
    project.write("test_it.py", SNAPSHOTS)
    assert "1 unused snapshot deleted" in project.run("--snapshot-update").output
    assert project.read("__snapshots__/test_it.ambr").count("# name:") == 4
    project.run().assert_all_passed(2)


def test_the_records_of_earlier_tests_are_not_looked_into(request):
    class Clock:
        def __init__(self):
            self.tests = {"earlier": {"seconds": 1}, "this": {"seconds": 2}}

        def pytest_sessionfinish(self):
            print(self.tests)

    clock = Clock()
    hook = FinishHook(request.session, clock, clock.pytest_sessionfinish, installed=False)
    assert [place[-1] for place in hook.snapshot({"earlier"}).holders if "tests" in place] == [
        "tests",
        "this",
    ]


def test_a_rank_may_still_change_the_record_of_an_earlier_test(project):
    project.write(
        "conftest.py",
        """
        import json, pathlib

        NOTES = {"test_it.py::test_first": []}

        def pytest_sessionfinish():
            pathlib.Path("notes.json").write_text(json.dumps(NOTES))
        """,
    )
    project.write(
        "test_it.py",
        """
        import conftest, pytest

        def test_first():
            pass

        @pytest.mark.ranks(1)
        def test_second():
            conftest.NOTES["test_it.py::test_first"].append("late")
        """,
    )
    project.run().assert_all_passed(2)
    assert project.read("notes.json") == {"test_it.py::test_first": ["late"]}
