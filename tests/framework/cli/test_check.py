"""`c10d-test check` and `doctor`, as a backend's author meets them."""

import re
import shlex
import signal
import sys

import pytest

CELLS = ("float32", "bool", "int8", "int16", "int32")
SELECTION = "test_dtype and (gather-float32 or {})".format(
    " or ".join(f"broadcast-{dtype}]" for dtype in CELLS)
)


@pytest.fixture
def flawed(project):
    return project.add("flawed")


@pytest.fixture(scope="module")
def checked(new_project):
    project = new_project().add("flawed")
    project.write(
        "described.py",
        """
        import dataclasses
        import pytest
        from test_flawed import FLAWED

        BACKEND = dataclasses.replace(FLAWED, unsupported=["gather"])

        def pytest_collection_modifyitems(items):
            for item in items:
                if "int16" in item.name:
                    item.own_markers.insert(0, pytest.mark.ranks(timeout=1).mark)
        """,
    )
    reports = [f"--report=report.{suffix}" for suffix in ("json", "html", "md")]
    run = project.c10d_test(
        "check", "described:BACKEND", *reports, "-p", "described", "-k", SELECTION
    )
    return project, run


def test_the_table_shows_each_kind_of_cell(checked):
    _, run = checked
    assert run.status == 1, run.output
    rows = [line.split() for line in run.output.splitlines()]
    assert ["float32", "int8", "int16", "int32", "bool"] in rows, run.output
    assert ["broadcast", "ok", "ERROR", "HANG", "CRASH", "WRONG"] in rows
    assert ["gather", "-"] in rows
    assert "FAILED: 2 passed, 4 failed, 1 unsupported" in run.output


def test_each_failure_has_one_line_of_plain_text(checked):
    _, run = checked
    kinds = re.findall(r"^(\w+) +TestComm::test_dtype", run.output, re.MULTILINE)
    assert kinds == ["wrong", "crash", "hang", "error"]
    assert "[bold]x[/bold] `|` @you \\x1b[2J" in run.output
    assert "\x1b" not in run.output


def test_the_json_report(checked):
    report = checked[0].read("report.json")
    assert (report["version"], report["complete"], report["verdict"]) == (1, True, "failed")
    assert {"torch", "python", "platform"} <= set(report["environment"])
    tests = {test["id"].rpartition("flawed-2-")[2][:-1]: test for test in report["tests"]}
    assert {name: (test["outcome"], test.get("kind")) for name, test in tests.items()} == {
        "all_gather-float32": ("passed", None),
        "gather-float32": ("unsupported", None),
        "broadcast-float32": ("passed", None),
        "broadcast-bool": ("failed", "wrong"),
        "broadcast-int8": ("failed", "error"),
        "broadcast-int16": ("failed", "hang"),
        "broadcast-int32": ("failed", "crash"),
    }
    assert "wanted" in tests["broadcast-bool"]["message"]


def test_every_report_is_written_and_nothing_else(checked):
    project, _ = checked
    names = {path.name for path in project.folder.iterdir() if path.suffix not in (".py", "")}
    assert names == {"pytest.ini", "report.json", "report.html", "report.md"}
    assert all("FAILED: 2 passed" in project.read(name) for name in ("report.html", "report.md"))


@pytest.mark.exhaustive
def test_the_command_for_a_failures_detail_works(checked):
    project, run = checked
    command = re.search(r"For a failure's detail: c10d-test (.*)", run.output)[1]
    again = project.c10d_test(*shlex.split(command))
    assert again.status == 1
    assert "FAILED: 0 passed, 1 failed" in again.output
    assert "failed in the test" in again.output
    assert "warnings summary" not in again.output


@pytest.mark.exhaustive
def test_torchs_fake_backend_fails(project):
    setup = "torch.testing._internal.distributed.fake_pg"
    run = project.c10d_test("check", "fake", "--setup", setup, "-x")
    assert run.status == 1, run.output
    assert re.search(r"^wrong TestComm::", run.output, re.MULTILINE), run.output


@pytest.mark.exhaustive
def test_under_xdist(project):
    run = project.c10d_test("check", "gloo", "-n", "2", "-k", "test_zeros", "--report", "r.json")
    assert run.status == 0, run.output
    report = project.read("r.json")
    assert report["totals"]["passed"] == report["selected"] > 10


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["glooo"], "unknown backend 'glooo'; choose from"),
        (["nowhere:BACKEND"], "cannot load 'nowhere:BACKEND'"),
        (["flawed", "--setup", "nowhere"], "cannot load the setup hook 'nowhere'"),
        (["flawed", "--setup", "test_flawed:raises"], "no licence for this device"),
        (["flawed", "--setup", "test_flawed:crashes_at_init"], "exited with"),
        (["flawed", "--setup", "test_flawed:hangs_at_init", "--c10d-timeout=1"], "timed out"),
        (["gloo", "--report", "missing/report.json"], "there is no folder"),
        (["gloo", "--report", "report.txt"], "must end in one of .json, .html, .md"),
        (["gloo", "-k", "no_such_test"], "nothing was checked"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
@pytest.mark.exhaustive
def test_bad_input_gets_one_message(flawed, args, message):
    run = flawed.c10d_test("check", *args)
    assert run.status != 0
    [last] = re.findall(r"^(?:ERROR:|No test ran).*", run.output, re.MULTILINE)
    assert message in last
    assert "TestComm::" not in run.output
    assert "INTERNALERROR" not in run.output


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGINT to send")
@pytest.mark.exhaustive
def test_an_interrupted_check_leaves_reports_marked_incomplete(project):
    process = project.python(
        *("-um", "pytest_c10d", "check", "gloo", "-v", "--report=r.json", "--report=r.md")
    )
    passes = (line for line in process.stdout if "PASSED" in line)
    next(passes), next(passes)
    process.send_signal(signal.SIGINT)
    run = project.finish(process)
    assert run.status == 2, run.output
    report = project.read("r.json")
    assert (report["complete"], report["verdict"]) == (False, "incomplete")
    assert 0 < len(report["tests"]) < report["selected"]
    assert "incomplete" in project.read("r.md")


@pytest.mark.exhaustive
def test_the_doctor_tries_each_backend_and_says_why_not(project):
    env = {"CUDA_VISIBLE_DEVICES": "", "NCCL_SOCKET_IFNAME": "ib7"}
    run = project.c10d_test("doctor", env=env)
    assert run.status == 0, run.output
    for line in (
        r"gloo +ok: all_reduce on 2 ranks",
        r"reference +ok: all_reduce on 2 ranks",
        r"nccl +cannot run: .*(no nccl|GPU)",
        r"NCCL_SOCKET_IFNAME +'ib7'",
        r"start method +(fork|spawn) \(",
        r"GPUs +0: ",
        r"/dev/shm +\w",
    ):
        assert re.search(line, run.output), run.output


@pytest.mark.exhaustive
def test_the_doctor_fails_a_backend_that_cannot_start(flawed):
    run = flawed.c10d_test("doctor", "flawed", "--setup", "test_flawed:raises")
    assert run.status == 1
    assert re.search(r"flawed +FAILED \(error\): .*no licence", run.output), run.output


def test_an_operations_name_selects_the_tests_that_share_it_with_others(project):
    project.write(
        "test_it.py",
        """
        from pytest_c10d import GLOO, common

        class TestComm(common.AbstractCommTest):
            backend = GLOO
        """,
    )
    listed = project.run("--collect-only", "-k", "all_reduce").output
    assert "[gloo-7]" in listed and "test_generated_program" in listed, listed
    assert "-scatter]" not in listed


def test_only_given_twice_selects_both_and_a_known_failure_that_passes_is_fixed(project):
    project.write(
        "described.py",
        """
        import dataclasses
        from pytest_c10d import GLOO, KnownFailure

        STALE = KnownFailure("test_dtype[*-broadcast-int8]", "once wrong")
        BACKEND = dataclasses.replace(GLOO, known_failures=[STALE])
        """,
    )
    fixed, *rest = (f"TestComm::test_dtype[gloo-2-broadcast-{it}]" for it in CELLS[2::-1])
    only = ("--only", fixed, "--only", ",".join(rest))
    run = project.c10d_test("check", "described:BACKEND", *only, "--report=r.json")
    assert run.status == 1
    assert "FAILED: 2 passed, 1 failed (1 fixed, but still declared to fail)" in run.output
    assert f"fixed {fixed}: [XPASS(strict)] fixed, so remove the known failure" in run.output
    assert "To declare what the backend refuses" not in run.output
    assert [test["kind"] for test in project.read("r.json")["tests"] if "kind" in test] == ["fixed"]
