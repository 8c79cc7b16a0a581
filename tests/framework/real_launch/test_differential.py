"""Drawn programs get the same verdicts, and leave the same files, here as in a real launch.

PROGRAMS=200 draws more of them, and FIRST=200 others.
"""

import os
import sys

import pytest
from tests.framework.real_launch import programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the programs fork")

FIRST = int(os.environ.get("FIRST", 0))
DRAWN = [programs.draw(FIRST + number) for number in range(int(os.environ.get("PROGRAMS", 4)))]


def launch_all(project, *args, env=None):
    project.add("drawn_launches")
    for program in DRAWN:
        project.write(f"{program.name}/{program.name}.py", program.text)
        (project.folder / program.name / "out").mkdir()
    # torchrun's store asks DNS for loopback's name.
    process = project.start(*args, env={"RES_OPTIONS": "attempts:0", **(env or {})})
    run, seen = project.finish(process, 300 + 30 * len(DRAWN)), {}
    for program in DRAWN:
        (result,) = (one for test, one in run.results.items() if f"{program.name}]" in test)
        out = project.folder / program.name / "out"
        left = programs.left_by(program, out, result.outcome == "passed")
        seen[program.name] = ({"verdict": result.outcome, **left}, result.text)
    return seen


@pytest.fixture(scope="module")
def real(new_project):
    return launch_all(new_project(), env={"REAL": "1"})


@pytest.fixture(
    scope="module", params=["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)]
)
def ours(new_project, request):
    # A warm server has imported modules that the real launch lacks, and those can change what
    # Python's exit frees. On Python 3.10, torch.distributed.checkpoint does.
    project = new_project().with_cold_servers()
    return launch_all(project, "--c10d-adopt", f"--c10d-start={request.param}")


@pytest.mark.parametrize("program", DRAWN, ids=lambda program: program.name)
def test_a_program_does_as_in_a_real_launch(program, real, ours):
    (wanted, _), (got, report) = real[program.name], ours[program.name]
    assert len(wanted) >= 5, "the program did not get to its work"
    assert got == wanted, f"{program.text}\n{report}"
