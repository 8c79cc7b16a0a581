"""Deadlocks, mismatches and hints, end to end."""

import re
import sys

import pytest
from expecttest import assert_expected_inline

from pytest_c10d.diagnosis import hints


@pytest.fixture(scope="module")
def run(new_project, start):
    return new_project().add("deadlocks").run(start)


def report(run, name):
    assert run[name].outcome == "failed"
    return run[name].text.partition("\nReproduce with")[0].partition("\nAs a consequence")[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (
            "test_different_collectives",
            "mismatch in the operation at collective #1 on the default group: "
            "rank 1 called broadcast, but rank 0 called all_reduce",
        ),
        (
            "test_ring_of_receives",
            "a circle of waits: rank 0 in recv -> rank 1 in recv -> rank 2 in recv -> rank 0",
        ),
        (
            "test_tags",
            "the tags differ: rank 0 calls send with tag 7, but rank 1 calls recv with tag 8",
        ),
        ("test_early_return", "rank 0 waits in all_reduce for rank 1, which finished"),
        (
            "test_across_groups",
            "a circle of waits: rank 0 in all_reduce -> rank 1 in all_reduce on group [0, 1]",
        ),
        ("test_async", "rank 0 waits in all_reduce for rank 1, which finished"),
        ("test_future", "rank 0 waits in all_reduce for rank 1, which finished"),
        ("test_new_group", "rank 2 did not make the new_group call for group [0, 1, 2]"),
        ("test_ddp_steps", "every rank must take the same number of steps"),
        ("test_ddp_steps_then_barrier", "rank 1's barrier() met DDP's gradient reduction"),
    ],
)
def test_a_deadlock_is_named_in_its_first_line(run, name, cause):
    headline = report(run, name).splitlines()[0]
    assert headline.startswith("deadlock: ")
    assert cause in headline


@pytest.mark.parametrize(
    ("name", "aspect", "values"),
    [
        ("test_reduce_op", "reduce op", "rank 1 passed MAX, but rank 0, rank 2 passed SUM"),
        ("test_dtype", "dtype", "rank 1 passed int32, but rank 0 passed float32"),
        ("test_size", "size", "rank 1 passed 8, but rank 0 passed 4"),
        ("test_root", "root", "rank 1 passed 1, but rank 0 passed 0"),
        ("test_splits", "split sizes", "rank 0 sends 2 elements to rank 1, which expects 5"),
        ("test_early_in_a_long_run", "reduce op", "#1 on the default group: rank 1 passed MIN"),
    ],
)
def test_a_mismatch_names_the_odd_rank_and_both_values(run, name, aspect, values):
    headline = report(run, name).splitlines()[0]
    assert f"mismatch in the {aspect} of" in headline
    assert values in headline


def test_the_wording_of_a_deadlock(run):
    assert_expected_inline(
        report(run, "test_early_return"),
        """\
deadlock: rank 0 waits in all_reduce for rank 1, which finished without the matching call.

rank  call                         at                    waits for
0     all_reduce(float32[4], SUM)  test_deadlocks.py:45  rank 1
1     (finished)

Last calls of rank 0:
  #1 barrier() at test_deadlocks.py:42
  #2 all_reduce(float32[4], SUM) at test_deadlocks.py:45
Last calls of rank 1:
  #1 barrier() at test_deadlocks.py:42
""",
    )


def test_the_wording_of_a_mismatch(run):
    assert_expected_inline(
        report(run, "test_reduce_op"),
        """\
mismatch in the reduce op of all_reduce at collective #1 on the default group: rank 1 passed MAX, but rank 0, rank 2 passed SUM.

rank  call                         at
0     all_reduce(float32[4], SUM)  test_deadlocks.py:89
1     all_reduce(float32[4], MAX)  test_deadlocks.py:89
2     all_reduce(float32[4], SUM)  test_deadlocks.py:89

Last calls of rank 0, rank 2:
  #1 all_reduce(float32[4], SUM) at test_deadlocks.py:89
Last calls of rank 1:
  #1 all_reduce(float32[4], MAX) at test_deadlocks.py:89
""",
    )


def test_a_skip_that_strands_a_peer_is_told_as_a_skip(run):
    assert report(run, "test_skip_strands_a_peer").startswith("only rank 1 skipped")


def test_what_cannot_be_proven_waits_for_the_deadline_and_shows_the_last_calls(run):
    text = report(run, "test_unprovable")
    assert text.startswith("timed out")
    assert re.search(r"Last calls of rank 0:(\n  .*)*\n  #2 all_reduce\(float32\[4\], SUM\)", text)


def test_the_unique_id_hint_says_what_rank_0_was_doing(run):
    assert re.search(
        r"Likely cause: .* That is rank 0, which was busy at test_deadlocks.py:\d+: "
        r"time.sleep\(600\)\.\nWhat to try: ",
        run["test_unique_id"].text,
    )


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("NCCL error: unhandled system error", "NCCL_DEBUG=INFO"),
        ("failed to open CUDA IPC handle", "CUDA_VISIBLE_DEVICES"),
        ("CUDA out of memory", "make groups once"),
        ("Duplicate GPU detected : rank 0 and rank 1", "world.device"),
        ("Connection closed by peer [127.0.0.1]", "that rank's report"),
        ("Gloo connectFullMesh failed with", "GLOO_SOCKET_IFNAME"),
        ("EADDRINUSE, message: address already in use", "port 0"),
        ("Cannot re-initialize CUDA in forked subprocess", "--c10d-start=spawn"),
        ("Found no NVIDIA driver on your system", "requires_nccl"),
        ("Distributed package doesn't have NCCL built in", "requires_nccl"),
        ("use_libuv was requested but PyTorch was built without", "skip_if_win32"),
    ],
)
def test_a_known_error_gets_two_lines(error, advice):
    [hint] = hints.for_text(error, str)
    cause, remedy = hint.splitlines()
    assert cause.startswith("Likely cause: ")
    assert advice in remedy


@pytest.fixture(scope="module")
def named(new_project):
    return new_project().add("meshes_and_threads").run()


def test_no_false_alarm_for_a_slow_rank_or_a_late_thread(project):
    run = project.add("innocents").run("-k", "test_slow_rank or test_work_queued")
    run.assert_all_passed(2)


@pytest.mark.exhaustive
def test_no_false_alarms_though_ranks_are_slow_or_have_threads(project):
    run = project.add("innocents", "slow_innocents").run("-k", "not compiled")
    assert run.outcomes_in("test_innocents.py") == {"passed"}, run.output
    assert run.outcomes_in("test_slow_innocents.py") - {"skipped"} == {"passed"}, run.output


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="needs a compiler")
def test_no_false_alarms_in_compiled_code(project):
    project.add("innocents").run("-k", "compiled").assert_all_passed(2)


def test_the_option_turns_the_checks_off(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(2)
        def test_it(world):
            dist.all_reduce(torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])
        """,
    )
    project.run("--c10d-diagnose=off").assert_all_passed(1)


def test_groups_go_by_their_mesh_dimension_and_their_making_crowds_out_nothing(named):
    text = report(named, "test_wrong_dimension")
    assert text.startswith('deadlock: rank 0 waits in all_reduce on mesh dimension "tp" [0, 1]')
    assert 'all_reduce(float32[1], SUM, mesh dimension "dp" [0, 2])' in text
    assert "Last calls of rank 0:\n  #1 barrier()" in text
    assert "new_group" not in text


@pytest.mark.parametrize(
    ("name", "thread", "advice"),
    [
        ("test_async_save", "async_save's thread", "give async_save a process_group of its own"),
        ("test_own_thread", "the thread 'metrics'", "give each thread a group of its own"),
    ],
)
def test_two_threads_on_one_group_are_named_before_the_deadline(named, name, thread, advice):
    text = report(named, name)
    assert text.startswith("two threads use one group: at collective #1")
    assert f"from {thread}, but rank 0 called all_reduce from the main thread; {advice}" in text
    assert "?" not in text and "timed out" not in named[name].text
