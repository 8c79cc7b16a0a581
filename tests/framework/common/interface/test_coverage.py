"""Every part of torch's interface to a backend is used by the suite, or listed as left out."""

import fnmatch
import re
import runpy
from pathlib import Path

import pytest

from pytest_c10d.backends import machine

HERE = Path(__file__).parent
PARTS = runpy.run_path(str(HERE / "backend_interface.py"))["parts"]()
RELEASE = "{}.{}".format(*machine.release())
USED = {path.stem: set(path.read_text().split()) for path in HERE.glob("*.txt")}
MANUAL = (HERE.parents[3] / "docs" / "coverage.md").read_text("utf-8")
TABLE = MANUAL.partition("### What stays out")[2].partition("\n## ")[0]
LEFT_OUT = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (.*?) \|", TABLE, re.MULTILINE)))


def is_left_out(part):
    """A function that is left out takes its arguments along."""
    names = (part, part.partition("(")[0])
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in LEFT_OUT)


def test_no_part_is_both_unused_and_unlisted():
    used = USED.get(RELEASE) or set().union(*USED.values())
    assert len(PARTS) > 300
    assert sorted(part for part in PARTS - used if not is_left_out(part)) == []


@pytest.mark.skipif(RELEASE not in USED, reason="this release was not measured")
def test_the_manual_has_the_measured_figures():
    assert f"| {RELEASE} | {len(PARTS)} | {len(USED[RELEASE])} |" in MANUAL


@pytest.mark.exhaustive
def test_the_suite_uses_what_was_measured(project):
    env = {"USED_PARTS": str(project.temp), "PYTHONPATH": str(HERE)}
    watched = ("--setup", "backend_interface:watch", "--diagnose", "off")
    run = project.finish(
        project.module("-m", "pytest_c10d", "check", "gloo", *watched, env=env), 1500
    )
    assert run.status == 0, run.output
    used = PARTS & {
        part for path in project.temp.glob("*.parts") for part in path.read_text().split()
    }
    measured = project.temp / f"{RELEASE}.txt"
    measured.write_text("\n".join([*sorted(used), ""]))
    assert used == USED.get(RELEASE), f"if this is right, copy {measured} to {HERE}"
