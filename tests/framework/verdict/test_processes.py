"""The verdicts on scripts, on shaken tests and on the run, as pure functions."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import pytest_c10d
from pytest_c10d.protocol.reports import Exited, Failure
from pytest_c10d.protocol.variation import Variation
from pytest_c10d.verdict import processes, run, shaken
from pytest_c10d.verdict.decision import Expected
from pytest_c10d.verdict.processes import End
from pytest_c10d.verdict.wording import explain

OWN = Failure("error", "ValueError: own", exception="ValueError")
LOST = Failure("error", "RuntimeError: Connection closed by peer", source="lost peer")


@pytest.mark.parametrize(
    ("ends", "summary"),
    [
        ([End(0, Exited(1), LOST), End(1, Exited(1), OWN)], "rank 1: ValueError: own"),
        ([End(0, Exited(1), LOST), End(1, Exited(3))], "rank 1 exited with code 3 in the test"),
        ([End(0, Exited(0)), End(1, Exited(-6))], "rank 1 was killed by SIGABRT in the test"),
        ([End(1, Exited(1), OWN), End(0, None)], "rank 1: ValueError: own"),
        ([End(0, Exited(0)), End(1, None)], "rank 1 gave no report in the test"),
    ],
)
def test_a_script_fails_for_its_first_cause(ends, summary):
    verdict = processes.of_a_script(ends, Expected())
    assert (verdict.outcome, explain(verdict)[0]) == ("failed", summary)


def test_a_script_passes_only_if_every_rank_exits_with_0():
    ends = [End(0, Exited(0)), End(1, Exited(0))]
    assert processes.of_a_script(ends, Expected()).outcome == "passed"


@pytest.mark.parametrize(
    ("end", "seconds"),
    [(End(0, Exited(0)), None), (End(0, Exited(1), OWN), 0), (End(0, Exited(1), LOST), 2.5)],
)
def test_only_a_lost_peer_is_waited_for(end, seconds):
    assert processes.seconds_left_to_the_rest([end]) == seconds


def search(fails, has_diverged=False, obstacle=""):
    def trial(variation):
        failure = "why\nand more" if fails(variation) else None
        return SimpleNamespace(
            failure=failure, has_diverged=has_diverged, places=["a", "b"], obstacle=obstacle
        )

    return shaken.search([Variation("late", 0), Variation("clock", 0), Variation("seed", 1)], trial)


def test_what_the_runs_of_a_shaken_test_come_to():
    assert search(lambda one: False) == (3, "", None)
    assert search(lambda one: False, obstacle="a file") == (0, "it cannot be rerun: a file", None)
    assert search(lambda one: True) == (
        0,
        "it cannot be rerun: a second plain run fails with why",
        None,
    )
    assert search(lambda one: one.kind == "clock") == (3, "", None)
    assert search(lambda one: one.kind == "clock", has_diverged=True)[2] == Variation("clock", 0)
    found = search(lambda one: one.kind == "late" and one.where != ("b",))
    assert found == (1, "", Variation("late", 0, ("a",)))


def test_a_problem_fails_a_run_that_has_not_failed_otherwise():
    assert [run.exit_status(0, []), run.exit_status(0, ["it"]), run.exit_status(2, ["it"])] == [
        0,
        1,
        2,
    ]


def test_only_one_module_of_the_runner_writes_an_outcome_or_a_status():
    package = Path(pytest_c10d.__file__).parent
    writing = re.compile(r"(\.outcome|\.exitstatus)(, [\w.]+)* \|?= |Verdict\(")
    writers = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if path.parent.name not in ("verdict", "cli") and writing.search(path.read_text("utf-8"))
    }
    # The second gives a usage error, for a report that cannot be written.
    assert writers == {"controller/telling/reporting.py", "report/plugin.py"}
