"""`c10d-test report`: merging, baselines, and reading what earlier releases wrote."""

import dataclasses
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from pytest_c10d.cli import report
from pytest_c10d.errors import Misuse
from pytest_c10d.report import as_json, baseline, files, merging
from pytest_c10d.report.records import Result, Run, Shard

RELEASED = sorted(Path(__file__).with_name("released").glob("*.json"))
KINDS = ("wrong", "error", "hang", "crash", "fixed")
MARKUP = "<img src=x> [bold]`x`"


def run_of(shard=None, **states):
    tests = tuple(
        Result(name, "failed", state)
        if state in KINDS
        else Result(name, state, "wrong" if state == "known_failure" else None)
        for name, state in states.items()
    )
    return Run(("mine",), tests, len(tests), True, shards=(Shard(*shard),) if shard else ())


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*inputs, baseline=None, outputs=(), **runs):
        for name, one in runs.items():
            files.write(Path(f"{name}.json"), one)
        console = Console(width=200, record=True)
        status = report.run(console, list(map(str, inputs)), baseline, outputs)
        return status, console.export_text()

    return run


@pytest.mark.parametrize(
    ("was", "now", "listed", "is_green"),
    [
        ("passed", "passed", None, True),
        ("passed", "wrong", "newly_failing", False),
        ("passed", "known_failure", "newly_failing", False),
        ("passed", "skipped", "newly_skipped", False),
        ("passed", "unsupported", "newly_skipped", False),
        ("wrong", "wrong", None, True),
        ("wrong", "hang", "newly_failing", False),
        ("error", "wrong", "newly_failing", False),
        ("wrong", "known_failure", None, True),
        ("error", "known_failure", "newly_failing", False),
        ("wrong", "passed", "fixed", True),
        ("wrong", "skipped", "newly_skipped", True),
        ("known_failure", "fixed", "fixed", True),
        ("known_failure", "crash", "newly_failing", False),
        ("fixed", "wrong", "newly_failing", False),
        ("skipped", "error", "newly_failing", False),
        ("skipped", "unsupported", None, True),
        (None, "wrong", "newly_failing", False),
        (None, "skipped", None, True),
    ],
)
def test_only_a_new_failure_or_a_pass_that_became_a_skip_fails(was, now, listed, is_green):
    earlier = run_of(other="passed", **({"it": was} if was else {}))
    run = baseline.compare(run_of(other="passed", it=now), earlier, "old.json")
    lists = [
        name for name in ("newly_failing", "fixed", "newly_skipped") if getattr(run.baseline, name)
    ]
    assert lists == ([listed] if listed else [])
    assert report.exit_status(run) == (0 if is_green else 1)


def test_a_baseline_excuses_neither_an_incomplete_run_nor_an_empty_one():
    cut_short = dataclasses.replace(run_of(it="wrong"), complete=False)
    for run in (cut_short, run_of()):
        assert report.exit_status(baseline.compare(run, run_of(it="wrong"), "old.json")) != 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_repeated_test_keeps_its_worst_result(order):
    merged = merging.merge([run_of(it="passed", a="passed"), run_of(it="hang")][::order])
    assert {test.id: test.state for test in merged.tests} == {"it": "hang", "a": "passed"}
    assert merged.selected == 2


@pytest.mark.parametrize(
    ("second", "told"),
    [
        ((2, 2, "all"), None),
        ((1, 2, "all"), "missing shard 2/2"),
        ((2, 3, "all"), "missing shard 1/3, 3/3"),
        ((2, 2, "fewer"), "the shards differ"),
    ],
)
def test_a_missing_shard_fails(command, second, told):
    runs = {"a": run_of((1, 2, "all"), a="passed"), "b": run_of(second, b="passed")}
    status, output = command("a.json,b.json", **runs)
    assert status == (1 if told else 0)
    assert (told or "PASSED: 2 passed") in output


def test_every_format_lists_the_changes_as_text(command):
    runs = {"old": run_of(**{MARKUP: "passed"}), "new": run_of(**{MARKUP: "wrong"})}
    outputs = ["out.json", "out.md", "out.html"]
    status, output = command("new.json", baseline="old.json", outputs=outputs, **runs)
    assert status == 1
    assert f"{MARKUP}: was passed, now wrong" in output
    saved, markdown, page = (Path(name).read_text("utf-8") for name in outputs)
    changes = json.loads(saved)["baseline"]["newly_failing"]
    assert changes == [{"id": MARKUP, "was": "passed", "now": "wrong"}]
    assert f"`` {MARKUP} ``: was passed" in markdown
    assert "WORSE than old.json" in page and "<img" not in page


def test_a_baseline_of_another_backend_is_refused(command):
    other = dataclasses.replace(run_of(it="wrong"), backends=("other",))
    with pytest.raises(Misuse, match="is a report of other, and this run is of mine"):
        command("new.json", baseline="old.json", new=run_of(it="wrong"), old=other)


@pytest.mark.parametrize(
    ("run", "status", "last", "red"),
    [
        (run_of(it="wrong", ok="passed"), 0, "NO WORSE", []),
        (run_of(it="hang", ok="passed"), 1, "WORSE", ["it"]),
        (run_of(it="wrong", ok="skipped"), 1, "WORSE", ["ok"]),
        (run_of((1, 2, "all"), ok="passed"), 1, "INCOMPLETE", ["the run as a whole"]),
        (
            dataclasses.replace(run_of(ok="passed"), failed_by="a hook"),
            *(1, "FAILED", ["the run as a whole"]),
        ),
    ],
)
def test_the_last_line_and_junit_agree_with_the_status(command, run, status, last, red):
    runs = {"old": run_of(it="wrong", ok="passed"), "new": run}
    got, output = command("new.json", baseline="old.json", outputs=["out.xml"], **runs)
    assert (got, output.splitlines()[-1][: len(last)]) == (status, last)
    cases = ElementTree.parse("out.xml").iter("testcase")
    assert [case.get("name") for case in cases for part in case if part.tag != "skipped"] == red


@pytest.mark.parametrize("told", ["excused", "--quick", "mine 1.2"])
def test_every_format_says_what_is_excused_or_left_out_and_the_version(command, told):
    environment = {"backend_version": "mine 1.2"}
    run = dataclasses.replace(run_of(it="wrong"), selection=("--quick",), environment=environment)
    outputs = ["out.json", "out.md", "out.html", "out.xml"]
    _, output = command("new.json", baseline="new.json", outputs=outputs, new=run)
    texts = {name: Path(name).read_text("utf-8") for name in outputs} | {"terminal": output}
    assert [name for name, text in texts.items() if told not in text] == []


def test_a_merged_report_becomes_complete_with_its_missing_shard(command):
    runs = {f"s{n}": run_of((n, 3, "all"), **{f"test{n}": "passed"}) for n in (1, 2, 3)}
    assert command("s1.json", "s2.json", outputs=["most.json"], **runs)[0] == 1
    status, output = command("most.json", "s3.json")
    assert (status, output.splitlines()[-1][:16]) == (0, "PASSED: 3 passed")


def test_a_blocked_call_in_an_earlier_report_is_a_hang():
    message = "rank 0: Failed: recv is still blocked after 5.2 s, but its timeout is 0.2 s"
    run = Run(("mine",), (Result("it", "failed", "wrong", message=message),), 1, True)
    assert as_json.parse(as_json.render(run).encode()).tests[0].kind == "hang"


def test_a_report_is_read_as_it_was_written():
    run = run_of((1, 2, "all"), **{"lone \ud800": "wrong", "b": "skipped"})
    run = baseline.compare(run, run_of(b="passed"), "old.json")
    assert as_json.parse(as_json.render(run).encode()) == run


def test_the_releases_reports_open_whole_merge_and_serve_as_baselines(command):
    assert [path.stem for path in RELEASED] == ["25ababb", "7d38853", "bb77e6b"]
    for path in RELEASED:
        assert command(path, baseline=str(path), outputs=["again.json"])[0] == 0
        stored, again = (json.loads(one.read_text()) for one in (path, Path("again.json")))
        [fixed] = [test for test in stored["tests"] if "XPASS" in test.get("message", "")]
        fixed["kind"] = "fixed"
        # They are compared with themselves here, and were written with no baseline.
        assert {key: again[key] for key in stored} == stored | {
            key: again[key] for key in stored.keys() & {"baseline"}
        }
    status, output = command(*RELEASED)
    assert (status, "FAILED: 1 passed, 2 failed (1 fixed" in output) == (1, True), output


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "Expecting value"),
        (b"<html>", "Expecting value"),
        (b"\x80\x81", "decode"),
        (b"[]", "no `version`"),
        (b'{"version": 2, "tests": []}', "its version is 2"),
        (b'{"version": 1, "tests": []}', "missing required field"),
        (b'{"version": 1, "tests": [{"id": "a", "outcome": "fine"}]}', r"tests\[0\].outcome"),
    ],
)
def test_a_file_that_is_no_report_gets_a_clear_error(tmp_path, content, reason):
    (tmp_path / "it.json").write_bytes(content)
    with pytest.raises(Misuse, match=f"it.json is not a JSON report.*{reason}"):
        files.read(tmp_path / "it.json")
