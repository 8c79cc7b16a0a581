"""`check --quick`, `--shard`, `--lf`, `--baseline`, and tests that are named by their ids."""

import importlib.util
import re
from pathlib import Path

import pytest

from pytest_c10d.cli import check, main, quick, selection
from pytest_c10d.common import AbstractStoreTest

FAULTS = Path(__file__).parents[1] / "common" / "faults"
BROADCASTS = "test_dtype and (broadcast-bool or broadcast-float32 or broadcast-int64)"
WRONG = "TestComm::test_dtype[flawed-2-broadcast-bool]"


def catching_tests():
    for path in sorted(FAULTS.glob("test_*.py")):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        for fault in (value for value in vars(module).values() if isinstance(value, type)):
            marks = vars(fault).get("pytestmark", ())
            caught = (mark.args for mark in marks if mark.name == "caught_by")
            yield from (test for base, test in caught if base is not AbstractStoreTest)


def test_quick_has_the_tests_that_catch_four_in_five_seeded_faults():
    names = [test.removesuffix("]").split("[") for test in catching_tests()]
    caught = [quick.includes(function, f"mine-{case}") for function, case in names]
    assert len(caught) > 100
    assert sum(caught) >= 0.8 * len(caught)


def test_quick_has_a_test_of_every_area(project):
    project.write(
        "areas.py",
        """
        from pytest_c10d.cli import quick
        from pytest_c10d.report.folding import _area

        def pytest_collection_finish(session):
            areas = set(map(_area, session.items))
            print(len(areas) > 20, areas - set(map(_area, filter(quick.has, session.items))))
        """,
    )
    assert "True set()" in project.c10d_test("check", "gloo", "--co", "-qq", "-p", "areas").output


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_shards_have_each_test_once_and_are_even(count):
    ids = [f"test_{name}[{case}]" for name in "abc" for case in range(11)]
    shards = [selection.shard_of(ids, number, count) for number in range(1, count + 1)]
    assert sorted(name for shard in shards for name in shard) == sorted(ids)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize(
    "option",
    ["--shard=0/4", "--shard=5/4", "--shard=1", "--shard=1/0", "--shard=a/b", "--device=cuda:0"],
)
def test_a_bad_option_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        main.main(["check", "gloo", option])
    assert repr(option.partition("=")[2]) in capsys.readouterr().err


def test_ids_are_told_from_the_values_of_options():
    ids = [WRONG, f"conformance.py::{WRONG}", f"../x/conformance.py::{WRONG}", "TestTimeout"]
    rest = ["-k", "TestComm", "-xk", "TestComm", "-n", "2"]
    assert check.split_ids([*ids[:2], *rest, *ids[2:]]) == (ids, rest)
    for words in (["--deselect", WRONG], [f"--deselect=conformance.py::{WRONG}"]):
        assert check.split_ids(words) == ([], ["--deselect", f"conformance.py::{WRONG}"])


@pytest.fixture
def run_check(project):
    project.add("flawed")
    env = {"XDG_CACHE_HOME": str(project.temp)}
    return lambda *args: project.c10d_test("check", "test_flawed:FLAWED", *args, env=env)


def test_shards_merge_and_the_result_excuses_its_own_failures(project, run_check):
    statuses = [
        run_check("-k", BROADCASTS, f"--shard={number}/2", f"--report={number}.json").status
        for number in (1, 2)
    ]
    assert statuses == [1, 0]
    merged = project.c10d_test("report", "1.json", "2.json", "--report", "all.json")
    assert (merged.status, "FAILED: 2 passed, 1 failed" in merged.output) == (1, True)
    alone = project.c10d_test("report", "2.json")
    assert (alone.status, "missing shard 1/2" in alone.output) == (1, True)
    again = run_check(f"conformance.py::{WRONG}", "--baseline", "all.json")
    assert again.status == 0, again.output
    assert "NO WORSE than all.json: 0 newly failing" in again.output


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", [[], ["--shard=2/2"]], ids=["whole", "shard"])
def test_lf_runs_what_failed(run_check, shard):
    # The failure is the second of these, and the first of the failures.
    chosen = ["-k", "test_dtype and (broadcast-bfloat16 or broadcast-bool)", *shard]
    assert ", 1 failed" in run_check(*chosen).output
    run = run_check("--lf", *(chosen if shard else []))
    assert "FAILED: 0 passed, 1 failed" in run.output
    assert re.search(rf"^wrong {re.escape(WRONG)}", run.output, re.MULTILINE)


@pytest.mark.exhaustive
def test_a_quick_shard_under_xdist(project, run_check):
    run_check("-k", BROADCASTS, "--quick", "--shard=1/1", "-n2", "--report=r.json")
    report = project.read("r.json")
    assert [test["dtype"] for test in report["tests"]] == ["float32"]
    assert report["shards"][0]["suite"]
