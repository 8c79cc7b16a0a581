import pytest


@pytest.fixture(scope="module")
def run(new_project, start):
    # Each spawned world takes seconds, and failures are told alike however it began.
    some = ["-k", "passes or assert"] if start.endswith("spawn") else []
    return new_project().add("called").run(start, *some)


def test_each_comes_out_as_its_name_says(run):
    outcomes = {"passes": "passed", "skips": "skipped", "fails": "failed", "xfails": "xfailed"}
    wanted = {name: outcomes[name.split("_")[1]] for name in run.results}
    assert run.outcomes() == wanted, run.output
    assert len(wanted) in (5, 17)


def test_a_failure_reads_like_a_ranked_tests(run):
    text = run["test_fails_with_an_assert"].text
    assert text.startswith("rank 1 failed in the test:")
    assert ">       assert answer == 42\nE       assert 41 == 42" in text
    assert "As a consequence:\n  rank 0: " in text
    assert "Reproduce with: pytest test_called.py::test_fails_with_an_assert" in text
    assert "pytest_c10d" not in text


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("with_a_deadlock", "deadlock: rank 0 waits in barrier for rank 1"),
        ("with_a_deadlock", "barrier()   test_called.py:"),
        ("with_a_deadlock", ": run_ranks(2, lambda world: world.rank or dist.barrier())"),
        ("to_return", "of type list, could not be returned"),
        ("to_return", "'_thread.lock'"),
        ("to_send", "argument 1, of type _thread.lock, could not be sent to the ranks"),
        ("for_a_warning", "UserWarning: take care"),
        ("for_a_crash_despite_its_mark", "rank 0 exited with code 0"),
        ("with_a_status", "rank 1 exited with code 3 in the test"),
        ("with_a_scripts_deadlock", "barrier()   train.py:5  rank 0"),
        ("for_a_missing_script", "run_ranks: there is no script at "),
        ("for_a_keyword", "has no keyword 'node'; choose from"),
        ("for_being_ranked[gloo-2]", "run_ranks cannot be used inside a ranked test"),
    ],
)
def test_the_failure_names_its_cause(run, name, wanted):
    if len(run.results) == 5:
        pytest.skip("left out with spawned ranks")
    assert wanted in run[f"test_fails_{name}"].text


def test_several_backends_each_get_the_test(project):
    project.write("test_it.py", "def test_it(run_ranks): pass")
    run = project.run("-o", "c10d_backend=gloo,nccl")
    assert list(run.results) == ["test_it[gloo]", "test_it[nccl]"]
