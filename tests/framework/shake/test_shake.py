"""`--c10d-shake` on real ranks."""

import re
import shlex
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="each variation starts new ranks")

IN_CI = "read_a or imported or threads or polls or measures or functions_result-wrong or rerun"
TOLD = {
    "test_read_at_the_start[gloo-2-{}]": r"rank 0 is late at the start\.",
    "test_read_after_a_call[gloo-3-{}]": (
        r"rank 2 is late after the all_gather_object at test_lucky.py:\d+\."
    ),
    "test_own_clock[gloo-2-imported-{}]": "the clock of rank 0 is ahead",
    "test_threads_share_a_group[gloo-2-{}]": "the thread 'MainThread' of rank 0 is late",
}
TOLD_OF_THE_REST = {
    "test_own_clock[gloo-2-time-{}]": "the clock of rank 0 is ahead",
    "test_own_clock[gloo-2-datetime-{}]": "the clock of rank 0 is ahead",
    "test_first_draw[gloo-2-{}]": "other seeds",
    "test_a_functions_result[{}]": "rank 0 is late at the start",
    "test_script[{}]": "the clock of rank 0 is ahead",
    "test_adopted[{}]": "rank 0 is late after the init_process_group",
}


def check_twins(run, name, told):
    assert run[name.format("right")].outcome == "passed", run.output
    assert re.search(f"(?m)^fails (when |with ){told}", run[name.format("wrong")].text), run.output


@pytest.fixture(scope="module")
def shaken(new_project):
    project = new_project().add("lucky")
    return project, project.run("--c10d-shake", "-k", IN_CI)


@pytest.mark.parametrize("name", TOLD)
def test_a_lucky_test_fails_and_its_twin_passes(shaken, name):
    check_twins(shaken[1], name, TOLD[name])


def test_correct_tests_pass_and_the_summary_counts(shaken):
    _, run = shaken
    assert run["test_polls_until_a_deadline"].outcome == "passed", run.output
    assert run["test_measures_its_own_time"].outcome == "passed", run.output
    assert "4 failed, 7 passed" in run.output
    assert "c10d: shook 10 test(s), under 49 variation(s)" in run.output


def test_a_test_that_cannot_be_rerun_says_so(shaken):
    _, run = shaken
    assert run["test_cannot_be_rerun"].outcome == "passed"
    assert re.search(r"not shaken: \S+: it cannot be rerun: .*FileExistsError", run.output)


def test_the_command_repeats_the_one_variation(shaken):
    project, run = shaken
    failure = run["test_read_after_a_call[gloo-3-wrong]"].text
    command = shlex.split(failure.partition("Reproduce with: pytest")[2])
    assert "--c10d-shake" not in command
    [again] = project.run(*command).results.values()
    assert again.text.splitlines()[0] == failure.splitlines()[0]


@pytest.mark.exhaustive
def test_they_all_pass_unshaken(project):
    project.add("lucky").run("--c10d-adopt").assert_all_passed()


@pytest.mark.exhaustive
def test_the_rest_under_xdist_with_all_plugins(project):
    project.add("lucky").with_all_plugins()
    selection = ("-k", f"not ({IN_CI})", "--junitxml=out.xml", "-o", "junit_logging=all")
    run = project.run("--c10d-shake", "--c10d-adopt", "-n2", "--timeout=20", *selection)
    for name, told in TOLD_OF_THE_REST.items():
        check_twins(run, name, told)
    assert sum(outcome != "passed" for outcome in run.outcomes().values()) == 6, run.output
    assert project.read("out.xml").count("[rank 1] once") == 1


@pytest.mark.exhaustive
def test_spawned_ranks_and_the_markers_keyword(project):
    text = project.add("lucky").read("test_lucky.py")
    project.write("test_lucky.py", text.replace("ranks(2)", "ranks(2, shake=True)"))
    run = project.run("--c10d-start=spawn", "-k", "at_the_start")
    check_twins(run, *next(iter(TOLD.items())))


@pytest.mark.exhaustive
def test_the_run_command_shakes_its_script(project):
    run = project.add("lucky").c10d_test("run", "--c10d-shake", "2", "test_lucky.py", "0")
    assert run.status == 1, run.output
    assert "fails when the clock of rank 0 is ahead" in run.output
    assert "c10d-test run --c10d-variation=clock-0 --c10d-seed=0 2 test_lucky.py 0" in run.output
