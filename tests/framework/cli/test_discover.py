"""`c10d-test discover`: what becomes "unsupported", and what is a defect."""

import itertools
import random
import re

import pytest

from pytest_c10d.backends import machine
from pytest_c10d.cli import declarations
from pytest_c10d.cli.suites import interfaces

PROBES = "test_dtype and (2-gather- or 2-broadcast- or 2-scatter-) and not broadcast-int16"


@pytest.fixture(scope="module")
def discovered(new_project):
    project = new_project().add("flawed")
    command = ("discover", "flawed", "--setup", "test_flawed:register")
    run = project.c10d_test(*command, "-o", "test_found.py", "-k", PROBES)
    assert run.status == 0, run.output
    return project


@pytest.mark.exhaustive
def test_only_a_refusal_on_every_rank_is_unsupported(discovered):
    declared = re.search(r"unsupported=\[(.*?)\]", discovered.read("test_found.py"), re.DOTALL)[1]
    assert declared.split() == ['"gather",']


@pytest.mark.exhaustive
def test_the_rest_are_listed_as_defects(discovered):
    defects = re.findall(r"^# - (\w+ \w+): (\w+):", discovered.read("test_found.py"), re.MULTILINE)
    assert dict(defects) == {
        "broadcast bool": "wrong",
        "scatter bool": "wrong",
        "broadcast int32": "crash",
        "broadcast int8": "error",
    }


@pytest.mark.exhaustive
def test_the_file_runs_unedited(discovered):
    wanted = {"gather-int64": "skipped", "broadcast-int64": "passed", "broadcast-bool": "failed"}
    tests = {f"test_dtype[flawed-2-{cell}]": outcome for cell, outcome in wanted.items()}
    run = discovered.run(*(f"test_found.py::TestComm::{test}" for test in tests))
    assert run.outcomes() == tests, run.output


@pytest.mark.exhaustive
def test_gloos_futures_are_no_defect(project):
    run = project.c10d_test("discover", "gloo", "-k", "test_futures")
    assert run.status == 0, run.output
    assert ", 0 defects." in run.output


def test_an_interrupted_search_keeps_what_it_has_learnt_and_claims_no_more(project):
    project.add("flawed").write(
        "interrupting.py",
        """
        def pytest_runtest_logstart(nodeid):
            if "gather-float32" in nodeid:
                raise KeyboardInterrupt
        """,
    )
    command = ("discover", "flawed", "--setup", "test_flawed:register", "-o", "test_found.py")
    run = project.c10d_test(*command, "-k", "test_dtype and 2-gather-", "-p", "interrupting")
    assert (run.status, run.output.splitlines()[-1][:8]) == (2, "PARTIAL:"), run.output
    written = project.read("test_found.py")
    assert "# PARTIAL. Only 2 of 17 probes ran" in written
    assert re.findall(r'"(gather.*)"', written) == ["gather+bfloat16", "gather+float16"]


def test_it_overwrites_nothing(project):
    project.write("test_mine.py", "precious")
    run = project.c10d_test("discover", "gloo", "-o", "test_mine.py")
    assert run.status != 0
    assert "overwrites nothing" in run.output
    assert project.read("test_mine.py") == "precious"


@pytest.mark.parametrize("seed", range(30))
def test_declarations_rule_out_what_was_refused_and_nothing_else(seed):
    chance = random.Random(seed)
    uses = list(itertools.product(["reduce", "gather", "send"], ["int8", "bool"], ["SUM", "MIN"]))
    refused = chance.sample(uses, chance.randrange(len(uses) + 1))
    entries = declarations.shortest(refused, set(uses) - set(refused))
    ruled_out = [use for use in uses if any(set(e.split("+")) <= set(use) for e in entries)]
    assert set(ruled_out) == set(refused)


@pytest.mark.exhaustive
def test_it_finds_the_optional_interfaces_that_gloo_declares(project):
    run = project.c10d_test("discover", "gloo", "-k", "test_interface")
    declared = set(
        re.findall(r'^ +"(\w+)",$', run.output.partition("unsupported=[")[2], re.MULTILINE)
    )
    lacking = {"abort", "completion_hooks", "device_coalescing", "device_id", "shrink", "split"}
    lacking -= {"split"} if machine.splits_on_a_cpu() else set()
    assert declared & interfaces.USES.keys() == lacking, run.output
    assert ", 0 defects." in run.output


@pytest.mark.exhaustive
def test_an_interface_that_crashes_is_a_defect(project):
    project.write(
        "crashing.py",
        """
        from c10d_reference import ReferenceGroup, describe

        class Crashing(ReferenceGroup):
            def set_timeout(self, timeout): 1 / 0
            def abort(self): 1 / 0

        BACKEND = describe("crashing", Crashing)
        """,
    )
    run = project.c10d_test("discover", "crashing:BACKEND", "-k", "abort or set_timeout")
    defects = re.findall(r"^defect: (\w+): error: .*ZeroDivisionError", run.output, re.MULTILINE)
    assert defects == ["abort", "set_timeout"], run.output
