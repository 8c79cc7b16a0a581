"""torchrun's variables, and ranks that die or freeze on purpose."""

import sys

import pytest


@pytest.fixture(scope="module")
def run(new_project, start):
    return new_project().add("launched").run(start)


def test_each_comes_out_as_its_name_says(run):
    outcomes = {"passes": "passed", "skips": "skipped", "fails": "failed", "is": "failed"}
    wanted = {name: outcomes[name.split("_")[1]] for name in run.results}
    if sys.platform == "win32":
        wanted["test_passes_on_ports_given_and_chosen[gloo-2]"] = "skipped"
    assert (len(wanted), run.outcomes()) == (14, wanted), run.output


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("test_fails_for_want_of_rank", "What to try: use ranks(torchrun_env=True)"),
        ("test_is_refused_for_its_nodes", "nodes=2 does not divide 3 ranks evenly"),
        ("test_fails_with_broken_recovery", "rank 0 failed in the test"),
        ("test_fails_with_broken_recovery", "Before that, rank 1 died on purpose."),
        ("test_fails_waiting_for_the_frozen", "waits in all_reduce for rank 1, which froze"),
        ("test_fails_for_a_second_death", "rank 2 "),
        ("test_fails_with_nobody_left", "every rank died or froze on purpose"),
    ],
)
def test_the_failure_names_its_cause(run, name, wanted):
    assert wanted in run[name].text


@pytest.mark.parametrize(
    "more", [[], pytest.param(["-n", "2"], marks=pytest.mark.exhaustive)], ids=repr
)
def test_the_option_is_a_default_that_a_marker_overrides(project, more):
    project.write("pytest.ini", "[pytest]\nc10d_torchrun_env = Yes\n")
    project.write(
        "test_it.py",
        """
        import os, pytest, torch.distributed as dist

        @pytest.mark.parametrize("again", range(4))
        @pytest.mark.ranks(2, init=False)
        def test_on(again):
            dist.init_process_group("gloo")
            dist.barrier()

        @pytest.mark.ranks(2, torchrun_env=False)
        def test_off():
            assert "RANK" not in os.environ
        """,
    )
    project.run(*more).assert_all_passed(5)
