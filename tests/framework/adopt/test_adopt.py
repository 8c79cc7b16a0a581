"""--c10d-adopt, on classes written for torch's harness."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="adoption is tried on Linux only")

SLICE = [
    "all_reduce_sum",
    "broadcast",
    "DistributedDataParallelCPU",
    "send_recv_with_tag",
    "ddp_buffer_hook_allreduce",
]
ONCE = """
    open("imported", "x").close()

    def pytest_addoption(parser):
        parser.addoption("--own", action="store_true")

    def pytest_sessionstart():
        open("started", "x").close()
"""


@pytest.fixture(scope="module")
def adopted(new_project):
    project = new_project().add("adopted")
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error::FutureWarning:test_adopted")
    project.write("conftest.py", ONCE)
    return project


@pytest.fixture(scope="module")
def run(adopted):
    preload = "--c10d-preload=torch.testing._internal.common_distributed"
    return adopted.run("--c10d-adopt", preload, "--own", "-rs")


@pytest.mark.parametrize(
    ("name", "outcome", "text"),
    [
        ("test_passes", "passed", ""),
        ("test_shards", "passed", ""),
        ("test_raises", "failed", "self.assertEqual(self.rank, 0)"),
        ("test_killed", "failed", "rank 1 was killed by SIGKILL"),
        ("test_pytest_fail", "failed", "Failed: not today"),
        ("test_deadlock", "failed", "deadlock: a circle of waits"),
        ("test_skip_with_reason", "skipped", "the moon is full"),
        ("test_skip_by_code", "skipped", "CUDA is not available"),
        ("test_warns", "passed", ""),
        ("test_expected_failure", "xfailed", ""),
        ("test_expected_exit", "passed", ""),
    ],
)
def test_outcomes(run, name, outcome, text):
    assert run[name].outcome == outcome, run[name].text
    assert text in run[name].text


def test_output_is_labelled(run):
    assert "[rank 1] said before" in run["test_raises"].sections


def test_a_skip_is_placed_at_its_test(run):
    assert run["test_skip_by_code"].text.partition(",")[0].endswith("test_adopted.py'")


def test_set_up_and_tear_down_run_once_each(run, adopted):
    diary = (adopted.folder / "diary").read_text().splitlines()
    assert len(diary) == len(set(diary)) == 20


def test_a_class_that_cannot_be_adopted_is_named(run):
    assert run["test_stays_with_torch"].outcome == "passed"
    assert "TestOwnJoining ran on torch's harness: it overrides _join_processes" in run.output


@pytest.mark.exhaustive
def test_a_slice_of_torchs_own_suite(project):
    chosen = [f"test_torchs_suite.py::TestTorchsSuite::test_{name}" for name in SLICE]
    env = {"BACKEND": "gloo", "WORLD_SIZE": "3", "CUDA_VISIBLE_DEVICES": ""}
    run = project.add("torchs_suite").run("--c10d-adopt", *chosen, env=env)
    assert [run[f"test_{name}"].outcome for name in SLICE] == ["passed"] * 4 + ["skipped"]
