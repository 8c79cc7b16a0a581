"""The rule set `training`: each rule has a planted bug and a correct twin."""

import re
from pathlib import Path

import pytest

from pytest_c10d.protocol.rules import TRAINING_RULES

SCENARIO = Path(__file__).parents[1] / "scenarios" / "silent.py"
FAILING = ("replicas", "lost-state", "shard-score")
NOTING_WARNINGS = """
def pytest_warning_recorded(warning_message, nodeid):
    if warning_message.category is RuntimeWarning:
        with open("warnings.txt", "a") as file:
            print(nodeid.partition("::")[2], repr(str(warning_message.message)), file=file)
"""


@pytest.fixture(scope="module", params=["ddp", pytest.param("fsdp", marks=pytest.mark.exhaustive)])
def found(request, new_project):
    """Gives each test's outcome, and all that was said of it."""
    project = new_project().add("silent")
    project.write("conftest.py", NOTING_WARNINGS)
    project.write("warnings.txt", "")
    chosen = "not fsdp" if request.param == "ddp" else "fsdp"
    run = project.run("-k", chosen, "--c10d-preload=torch._dynamo", "--c10d-timeout=30")
    warned = dict(line.split(" ", 1) for line in project.read("warnings.txt").splitlines())
    return {
        re.sub(r"gloo-2-?|(ddp|fsdp)-|\[gloo-2\]", "", name).removesuffix("[]"): (
            result.outcome,
            result.text + warned.get(name, ""),
        )
        for name, result in run.results.items()
    }


@pytest.mark.parametrize("program", [*sorted(TRAINING_RULES), "same-samples-by-seed"])
def test_a_rule_names_its_bug_and_not_the_twin(found, program):
    rule, function = program.removesuffix("-by-seed"), program.replace("-", "_")
    outcome, told = found[f"test[bug-{function}]"]
    assert (outcome, f"[{rule}]" in told) == ("failed" if rule in FAILING else "passed", True), told
    assert "test_silent.py:" in told
    assert found[f"test[right-{function}]"] == ("passed", "")


@pytest.mark.parametrize("found", ["ddp"], indirect=True)
def test_other_correct_programs_get_no_word(found):
    correct = [name for name in found if name.startswith(("test_a", "test_local"))]
    assert [found[name] for name in correct] == [("passed", "")] * 4


@pytest.mark.parametrize("found", ["ddp"], indirect=True)
def test_the_advice_fits(found):
    assert "not the state of an optimizer such as Adam" in found["test_join"][1]
    assert "move it out of the block" in found["test_stray_barrier"][1]
    assert "join()" not in found["test_stray_barrier"][1]


@pytest.mark.exhaustive
def test_run_has_them_on_and_counts_their_warnings(project):
    arguments = ("2", str(SCENARIO), "same_order", "ddp", ".")
    run = project.c10d_test("run", *arguments)
    assert "Fix: call sampler.set_epoch(epoch)" in run.output
    assert (run.status, run.output.splitlines()[-1]) == (0, "PASSED: it ran on 2 ranks. 1 warning.")
    allowed = project.c10d_test("run", "--rules=-same-order", *arguments)
    assert allowed.output.splitlines()[-1] == "PASSED: it ran on 2 ranks."
