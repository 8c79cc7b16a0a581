"""Bad input gets one clear message, and gates decide before any rank starts."""

import subprocess
import sys

import pytest

NOTES_ITS_PROCESS = """
    import filelock, pytest_c10d

    def pytest_configure(config):
        with filelock.FileLock("lock"), open("processes", "a") as file:
            print("worker" if pytest_c10d.is_rank(config) else "controller", file=file)
"""


@pytest.fixture(scope="module")
def misused(new_project):
    project = new_project().add("misuse")
    project.write("conftest.py", NOTES_ITS_PROCESS)
    return project


@pytest.fixture(scope="module")
def run(misused):
    return misused.run("--strict-markers")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_zero", "a world size must be a whole number from 1 to 128; got 0"),
        ("test_text", "from 1 to 128; got '2'"),
        ("test_negative_size", "from 1 to 128; got -1"),
        ("test_too_many", "129 ranks are over the limit of 128; --c10d-max-ranks raises it"),
        ("test_keyword", "no keyword 'timeut'; choose from backend, timeout, init, isolation"),
        ("test_timeout", "timeout is -1; give a number of seconds above 0"),
        ("test_backend", "unknown backend 'glue'; choose from"),
        ("test_isolation", "isolation is 'thread'; choose from process, group, none"),
        ("test_env", "give a mapping of text to text"),
        ("test_no_marker", "the world fixture needs the ranks marker"),
        ("test_gate_without_its_argument", "skip_if_lt_x_gpu(x): missing"),
    ],
)
def test_one_message_names_the_test(run, name, message):
    assert run[name].outcome == "failed"
    [line] = run[name].text.strip().splitlines()
    assert name in line
    assert message in line


def test_open_gates_let_a_test_run(run):
    assert run["test_gate_bare"].outcome == "passed"
    assert run["test_gate_called"].outcome == "passed"
    assert run["test_gate_windows"].outcome == ("skipped" if sys.platform == "win32" else "passed")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("test_gate_gpus", "needs 1000 GPU(s)"),
        ("test_gate_nccl_version", "nccl"),
        ("test_gate_backend", "no backend named glue"),
    ],
)
def test_closed_gates_skip_with_a_reason(run, name, reason):
    assert run[name].outcome == "skipped"
    assert reason.lower() in run[name].text.lower()


def test_no_rank_was_started_for_any_of_those(run, misused):
    assert misused.read("processes").split() == ["controller"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--c10d-start=thread", "choose from auto, fork, spawn"),
        ("-oc10d_isolation=all", "choose from process, group, none"),
        ("--c10d-timeout=nan", "a number of seconds above 0"),
        ("--c10d-backend=glue", "unknown backend 'glue'; choose from"),
        ("--c10d-backend=no_such:THING", "cannot load 'no_such:THING'"),
        ("--c10d-require=nccl=1000", "--c10d-require nccl: "),
    ],
)
def test_a_bad_option_is_a_usage_error(project, argument, message):
    project.write("test_it.py", "def test_it(): pass")
    run = project.run(argument)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert message in run.output
    assert "Traceback" not in run.output


def test_backends_come_from_the_option_or_its_ini_twin(project):
    project.write("pytest.ini", "[pytest]\nc10d_backend = GLOO Nccl\nc10d_max_ranks = 200")
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(2, 200)\ndef test_it(): pass")
    listed = project.run("--collect-only", "-q", "-k", "nccl").output.splitlines()
    assert listed[:3] == ["test_it.py::test_it[nccl-2]", "test_it.py::test_it[nccl-200]", ""]


def test_a_run_with_no_ranked_test_never_imports_torch(project):
    project.write("torch/__init__.py", "open('imported', 'w').close()")
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_c10d import GLOO, MultiProcessTestCase, skip_if_win32

        def test_plain(): pass
        """,
    )
    project.run(cold=True).assert_all_passed(1)
    assert not (project.folder / "imported").exists()


def test_a_testcase_fails_outside_pytest(project):
    project.write(
        "test_it.py",
        """
        from pytest_c10d import MultiProcessTestCase

        class TestIt(MultiProcessTestCase):
            def setUp(self): pass
            def test_it(self): print("the body ran")
        """,
    )
    command = [sys.executable, "-m", "unittest", "test_it"]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "run it with `pytest`" in done.stderr
    assert "the body ran" not in done.stdout


def test_known_failures_are_strict_and_must_match_a_test(project):
    source = """
        import pytest
        from pytest_c10d import Backend, KnownFailure

        MINE = Backend("mine", backend="gloo", known_failures=[
            KnownFailure("test_it[*-1]", "a defect", link="a link"),
            KnownFailure("test_fixed", "long gone"),
            {}
        ])
        pytestmark = pytest.mark.ranks(1, backend=MINE)

        @pytest.mark.parametrize("number", [0, 1])
        def test_it(number): assert number == 0

        def test_fixed(): pass
    """
    project.write("test_it.py", source.format(""))
    run = project.run()
    assert list(run.outcomes().values()) == ["passed", "xfailed", "failed"]
    assert run["test_it[mine-1-1]"].reason == "known failure: a defect (a link)"
    assert "remove the known failure 'test_fixed'" in run["test_fixed"].text

    project.write("test_it.py", source.format('KnownFailure("test_it[*-2]", "misspelt")'))
    run = project.run()
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "match no test: 'test_it[*-2]'" in run.output
