"""c10d-test fuzz."""

import sys

import pytest

from pytest_c10d import GLOO, NCCL, Backend, KnownFailure
from pytest_c10d.common.comm.kit.scope import Scope
from pytest_c10d.common.comm.programs import drawing

FAULTY = """
    import os, threading, torch
    from c10d_reference import ReferenceGroup, describe

    class Faulty(ReferenceGroup):
        def write(self, output, value):
            if output.element_size() == 2 and output.numel() > 100:
                {fault}
            super().write(output, value)

    FAULTY = describe("faulty", Faulty)
"""


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("value = torch.zeros_like(value)", "first wrong index"),
        pytest.param("os.abort()", "was killed by SIGABRT", marks=pytest.mark.exhaustive),
        pytest.param("threading.Event().wait()", "timed out", marks=pytest.mark.exhaustive),
    ],
    ids=["wrong", "crash", "hang"],
)
def test_a_fault_is_shrunk_and_written_as_a_test(project, fault, told):
    project.write("mine.py", FAULTY.format(fault=fault))
    project.write("test_fuzz_mine_faulty_1.py", "# An earlier find")
    run = project.c10d_test("fuzz", "mine:FAULTY", "--seed", "1", "--c10d-timeout=10")
    assert run.status == 1, run.output
    assert "It shrank to 1 call(s)" in run.output
    assert "Reproduce with: python -m pytest test_fuzz_mine_faulty_1_2.py" in run.output
    assert project.read("test_fuzz_mine_faulty_1.py") == "# An earlier find"
    assert "thread" not in project.read("test_fuzz_mine_faulty_1_2.py")
    again = project.run("test_fuzz_mine_faulty_1_2.py", "--c10d-timeout=5")["test_found"]
    assert told in again.text or (sys.platform == "win32" and again.outcome == "failed")


def test_a_sound_backend_passes(project):
    run = project.c10d_test("fuzz", "gloo", "--seconds", "1", "--seed", "0")
    assert (run.status, list(project.folder.glob("*.py"))) == (0, []), run.output
    assert "Found nothing in" in run.output


@pytest.mark.parametrize(
    ("arguments", "told"),
    [(["gloo", "--seconds", "-1"], "seconds above 0"), (["gloo,nccl"], "names several")],
)
def test_bad_input_is_refused(project, arguments, told):
    run = project.c10d_test("fuzz", *arguments)
    assert run.status and told in run.output


def steps_for(backend):
    return [s for seed in range(10) for s in drawing.draw(seed, 3, 100, Scope(backend)).steps]


def test_a_seed_gives_one_program():
    assert steps_for(GLOO) == steps_for(GLOO)


def test_capabilities_and_known_failures_are_respected():
    assert all(NCCL.supports(*step.call.needs) for step in steps_for(NCCL))
    known = [KnownFailure("test_reduce_op[*-MAX]", "wrong"), KnownFailure("test_uneven", "wrong")]
    avoided = Backend("mine", known_failures=known, unsupported=["subgroups"])

    def is_affected(step):
        return [step.call.reduce_op == "MAX", bool(step.call.rows), bool(step.group)]

    assert all(map(any, zip(*map(is_affected, steps_for(Backend("mine"))), strict=True)))
    assert not any(any(is_affected(step)) for step in steps_for(avoided))


def test_lengths_lie_on_both_sides_of_powers_of_two():
    lengths = {step.call.shape[0] for step in steps_for(GLOO) if len(step.call.shape) == 1}
    assert {255, 256, 257} <= lengths and max(lengths) > 2**20 - 2
