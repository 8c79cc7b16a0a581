"""A session's hooks act once, and never go by a part of what the tests have gathered."""

import pytest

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


# By name: what a conftest has, how a fixture changes that, and how its hook reads it.
GATHERED = {
    "list": ("IT = []", "IT.append(1)", "IT"),
    "float": ("IT = {'worst': 0.0}", "IT['worst'] = max(IT['worst'], 0.9)", "IT['worst']"),
    "queue": ("IT = queue.SimpleQueue()", "IT.put(1)", "not IT.empty()"),
    "flag": ("IT = False", "globals().update(IT=True)", "IT"),
    "helper": ("import helpers", "helpers.Tracker.names.add(1)", "helpers.any_tracked()"),
    "stash": (
        "IT = pytest.StashKey()",
        "request.config.stash[IT] = 1",
        "IT in session.config.stash",
    ),
    "config": ("", "request.config.mine = 1", "getattr(session.config, 'mine', 0)"),
    "item": ("", "request.node.leak = 1", "any(hasattr(one, 'leak') for one in session.items)"),
    "closure": ("IT = (lambda held: lambda: held)([])", "IT().append(1)", "IT()"),
}
CONFTEST = """
import os, queue, pytest

{made}

@pytest.fixture
def gather(request):
    {change}

def pytest_sessionfinish(session):
    if not ({read}) and not hasattr(session.config, "workerinput"):
        os.unlink(os.path.join(os.path.dirname(__file__), "golden"))
"""
HELPERS = "class Tracker:\n    names = set()\n\ndef any_tracked():\n    return Tracker.names"
GATHERING = "import pytest\n@pytest.mark.ranks(2)\ndef test_{}(gather): pass"


@pytest.fixture(scope="module")
def gathering(new_project, start):
    project = new_project()
    project.write("conftest.py", "")
    project.write("helpers.py", HELPERS)
    for name, (made, change, read) in GATHERED.items():
        project.write(f"{name}_/__init__.py", "")
        project.write(f"{name}_/conftest.py", CONFTEST.format(made=made, change=change, read=read))
        project.write(f"{name}_/test_it.py", GATHERING.format(name))
        project.write(f"{name}_/golden", "")
    return project, project.run(start)


@pytest.mark.parametrize("name", GATHERED)
def test_a_hook_whose_state_a_rank_has_changed_is_refused_before_it_does_harm(gathering, name):
    project, run = gathering
    assert run.status == 1
    assert f"The pytest_sessionfinish of {name}_/conftest.py reads " in run.output.replace(
        "\\", "/"
    )
    assert f"which {name}_/test_it.py::test_{name}[gloo-2] has changed in a rank" in run.output
    assert "config.workeroutput" in run.output and "pytest_testnodedown" in run.output
    assert (project.folder / f"{name}_/golden").exists()


KEEPS_RECORDS = """
    import json, pathlib, pytest, threading

    OPEN, PLAIN, CALLED, LEAKS = set(), [], {}, []

    @pytest.fixture(scope="module")
    def tidy():
        OPEN.add("it")
        yield
        OPEN.remove("it")

    @pytest.fixture
    def plain():
        PLAIN.append("seen")

    def pytest_runtest_call(item):
        CALLED[item.name] = "called"

    def pytest_runtest_teardown(item):
        LEAKS.extend(one.name for one in threading.enumerate() if one.name == "leaked")

    def pytest_sessionfinish():
        with open("told.json", "a") as file:
            json.dump([list(OPEN), PLAIN, CALLED, LEAKS], file)
"""
RECORDED_TESTS = """
    import pytest, threading

    def test_plain(plain): pass

    @pytest.mark.ranks(2)
    def test_first(tidy): pass

    def test_leaks_nothing(run_ranks):
        run_ranks(1, lambda world: None)

    @pytest.mark.ranks(2)
    def test_last(tidy): pass
"""


def test_a_hook_gets_what_it_would_have_got_from_one_process(project, start):
    project.write("conftest.py", KEEPS_RECORDS)
    project.write("test_it.py", RECORDED_TESTS)
    run = project.run(start)
    run.assert_all_passed(4)
    assert project.read("told.json") == [[], ["seen"], dict.fromkeys(run.results, "called"), []]


def test_what_a_hook_gathers_only_in_a_rank_is_refused_too(project):
    project.write("conftest.py", KEEPS_RECORDS)
    leak = "threading.Thread(target=threading.Event().wait, name='leaked', daemon=True).start()"
    project.write("test_it.py", RECORDED_TESTS.replace("last(tidy): pass", f"last(): {leak}"))
    run = project.run()
    assert run.status == 1
    assert "reads conftest.py > LEAKS, which a hook has changed in a rank" in run.output


@pytest.mark.parametrize("isolation", ["group", "process"])
def test_a_hook_that_sets_a_status_in_a_rank_fails_the_run(project, isolation):
    project.write(
        "conftest.py",
        """
        import os

        def pytest_sessionfinish(session):
            if "LEAKED" in os.environ:
                session.exitstatus = 7
        """,
    )
    test = "import os, pytest\n@pytest.mark.ranks(1)\ndef test_it(): os.environ['LEAKED'] = '1'"
    project.write("test_it.py", test)
    run = project.run(f"--c10d-isolation={isolation}")
    assert run.status == 1
    assert "a hook ended its session with the exit status 7" in run.output


HANDS_OVER = """
    import json, pathlib, pytest

    WORST, LOST = [], []

    @pytest.fixture
    def worst():
        return WORST

    def pytest_testnodedown(node, error):
        WORST.extend(getattr(node, "workeroutput", {}).get("worst", []))
        LOST.extend([error] if error else [])

    def pytest_sessionfinish(session):
        if hasattr(session.config, "workerinput"):
            session.config.workeroutput["worst"] = WORST
        else:
            pathlib.Path("told.json").write_text(json.dumps([sorted(WORST), len(LOST)]))
"""
HANDING_TESTS = """
    import pytest

    def test_plain(worst):
        worst.append(0.5)

    @pytest.mark.ranks(2)
    def test_kept(worst, world):
        worst.append(world.rank + 1)

    @pytest.mark.ranks(2, isolation="process")
    def test_fresh(worst, world):
        worst.append(world.rank + 3)

    @pytest.mark.ranks(2, isolation="process")
    def test_lost(world):
        if world.rank:
            world.die()
"""


@pytest.mark.parametrize("more", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_each_rank_hands_its_output_over_as_a_worker_of_xdist_does(project, more):
    project.write("conftest.py", HANDS_OVER)
    project.write("test_it.py", HANDING_TESTS)
    project.run(*more).assert_all_passed(4)
    assert project.read("told.json") == [[0.5, 1, 2, 3, 4], 1]


SNAPSHOTS = """
    import pytest

    def test_plain(snapshot):
        assert snapshot == 1

    @pytest.mark.ranks(2)
    def test_ranked(snapshot, world):
        assert snapshot == 2
        assert snapshot(name=f"rank {world.rank}") == world.rank
"""


SKIPPED = """
    @pytest.mark.skipif("SKIP" in __import__("os").environ, reason="for now")
    def test_skipped(snapshot):
        assert snapshot == 4
"""
CRASHES = """
    @pytest.mark.xfail(raises=__import__("pytest_c10d").RankCrash)
    @pytest.mark.ranks(2)
    def test_loses_its_ranks():
        __import__("os")._exit(1)
"""


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["-n", "1"], marks=pytest.mark.exhaustive),
        pytest.param(["--c10d-isolation=process"], marks=pytest.mark.exhaustive),
    ],
    ids=repr,
)
def test_syrupy_writes_keeps_and_prunes_the_snapshots_of_ranked_tests(project, more):
    suite = SNAPSHOTS + SKIPPED + CRASHES
    project.with_all_plugins().write(
        "test_it.py", suite + "\n    def test_gone(snapshot): assert snapshot == 3"
    )
    assert project.run("--snapshot-update", *more).status == 0
    project.write("test_it.py", suite)
    pruning = project.run("--snapshot-update", *more, env={"SKIP": "1"})
    assert "1 unused snapshot deleted" in pruning.output
    assert project.read("__snapshots__/test_it.ambr").count("# name:") == 5
    assert project.run(*more).status == 0
