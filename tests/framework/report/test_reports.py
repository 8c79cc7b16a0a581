"""The report formats, and the page in a real browser."""

import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from pytest_c10d.backends.capabilities import DTYPES, OPERATIONS
from pytest_c10d.errors import Misuse
from pytest_c10d.report import as_json, as_markdown, as_xml, files, terminal
from pytest_c10d.report.records import Result, Run

HOSTILE = "</pre><img src=x onerror=\"document.title='ran'\"> `` [link](x) | *bold* \x1b[2J \ud800"


def cell(operation, dtype, outcome, **more):
    name = f"conformance.py::TestComm::test_dtype[mine-2-{operation}-{dtype}]"
    facts = {"area": "support", "backend": "mine", "world_size": 2}
    return Result(name, outcome, operation=operation, dtype=dtype, **facts, **more)


RUN = Run(
    backends=("mine",),
    tests=(
        cell("all_reduce", "float32", "passed"),
        cell("all_reduce", "int8", "failed", kind="wrong", message=HOSTILE, detail=HOSTILE),
        cell("gather", "float32", "unsupported", reason="mine has no gather"),
        cell("scatter", "int8", "known_failure", kind="hang", reason=HOSTILE, message="timed out"),
        Result(f"test_own.py::test[{HOSTILE}]", "skipped", area=HOSTILE, reason=HOSTILE),
    ),
    selected=5,
    complete=True,
    notes=(HOSTILE,),
)


def test_version_1_of_the_json_format_keeps_its_keys():
    report = json.loads(as_json.render(RUN))
    assert report["version"] == 1
    assert set(report) >= {
        *("version", "verdict", "complete", "stopped_by", "backends", "command", "started"),
        *("seconds", "environment", "selected", "totals", "notes", "tests"),
    }
    assert report["tests"][1] == {
        "id": "conformance.py::TestComm::test_dtype[mine-2-all_reduce-int8]",
        "outcome": "failed",
        "kind": "wrong",
        "message": HOSTILE,
        "detail": HOSTILE,
        "seconds": 0,
        "area": "support",
        "backend": "mine",
        "world_size": 2,
        "operation": "all_reduce",
        "dtype": "int8",
    }
    manual = (Path(__file__).parents[3] / "docs" / "reports.md").read_text("utf-8")
    keys = {*report, *(key for test in report["tests"] for key in test)}
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_foreign_text_stays_text_in_markdown():
    html = MarkdownIt("commonmark").enable("table").render(as_markdown.render(RUN))
    assert "onerror" in html
    assert not re.search(r"<(img|a|em|pre)\b|\x1b", html)
    for table in re.findall(r"<table>.*?</table>", html, re.DOTALL):
        assert "onerror" not in re.sub(r"<code>.*?</code>", "", table)


def test_a_failed_write_leaves_the_old_report(tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.json"
    path.write_text("old")
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(Misuse, match="No space left"):
        files.write(path, RUN)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(path.name, "old")]


def test_a_plain_pytest_run_writes_a_report(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.ranks(2)
        def test_ranked(world):
            assert world.rank == 0

        @pytest.fixture
        def breaks_late():
            yield
            raise OSError("in teardown")

        def test_plain(breaks_late):
            pass

        @pytest.mark.skip(reason="not today")
        def test_skipped():
            pass
        """,
    )
    assert project.run("--c10d-report", "report.json").status == 1
    tests = project.read("report.json")["tests"]
    assert [(test["id"], test["outcome"], test.get("kind")) for test in tests] == [
        ("test_it.py::test_ranked[gloo-2]", "failed", "wrong"),
        ("test_it.py::test_plain", "failed", "error"),
        ("test_it.py::test_skipped", "skipped", None),
    ]


def test_foreign_text_stays_text_in_junit():
    root = ElementTree.fromstring(as_xml.render(RUN))
    assert root.find("testsuite/testcase/failure").text.startswith("</pre><img src=x")


def test_a_run_that_a_session_hook_has_failed_is_no_pass(project):
    project.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 1")
    project.write("test_it.py", "def test_it(): pass")
    assert project.run("--c10d-report", "report.json").status == 1
    report = project.read("report.json")
    assert report["verdict"] == "failed"
    assert "exit status 1" in report["failed_by"]


@pytest.fixture
def page(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api")
    files.write(tmp_path / "report.html", RUN)
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        yield page


def test_the_page_filters_and_shows_foreign_text_as_text(page):
    def shown():
        return [
            name.rpartition("-2-")[2] for name in page.locator(".name:visible").all_inner_texts()
        ]

    assert len(shown()) == 5
    page.fill("#filter", "ALL_reduce")
    assert shown() == ["all_reduce-int8]", "all_reduce-float32]"]
    page.select_option("#outcome", "passed")
    assert shown() == ["all_reduce-float32]"]
    assert page.inner_text("#shown") == "1 of 5 tests"

    page.click("td.wrong button")
    assert shown() == ["all_reduce-int8]"]
    assert page.inner_text("pre:visible").startswith("</pre><img src=x")
    assert page.locator("img").count() == 0
    assert page.title() == "mine: torch.distributed conformance"


def test_a_users_own_words_decide_nothing(project):
    project.write(
        "test_it.py",
        """
        import pytest

        pytestmark = pytest.mark.ranks(1)

        def test_skip(): pytest.skip("unsupported: my own words")
        def test_xfail(): pytest.xfail("known failure: my own words")

        @pytest.mark.c10d_needs("PREMUL_SUM")
        def test_lacking(): pass
        """,
    )
    project.run("--c10d-report=it.json")
    assert [(test["outcome"], test["reason"]) for test in project.read("it.json")["tests"]] == [
        ("skipped", "unsupported: my own words"),
        ("known_failure", "known failure: my own words"),
        ("unsupported", "gloo has no PREMUL_SUM"),
    ]


def test_the_terminals_support_table_fits_100_columns():
    cells = [cell(name, dtype, "known_failure") for name in OPERATIONS for dtype in (*DTYPES, None)]
    console = Console(width=200, record=True)
    terminal.show(Run(("mine",), tuple(cells), len(cells), complete=True), console)
    text = console.export_text()
    assert max(map(len, text.splitlines())) <= 100
    assert text.count(" known") >= len(cells)
