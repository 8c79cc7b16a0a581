"""What is new for each test, and what is kept."""

import json
import sys

import pytest

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")

DIARY = """
    import filelock, json, os, pytest, torch, torch.distributed as dist

    groups = []

    def note(*entry):
        with filelock.FileLock("lock"), open("{name}.diary", "a") as file:
            file.write(json.dumps(entry) + "\\n")

    @pytest.fixture(scope="module")
    def shared():
        yield
        note("torn down", os.getpid())

    @pytest.mark.ranks(2, isolation={isolation!r}, env=dict(ITS_OWN_POOL="{name}"))
    @pytest.mark.parametrize("step", range(4))
    def test_{name}(world, shared, step):
        if dist.group.WORLD not in groups:
            groups.append(dist.group.WORLD)
        if world.rank == 0:
            note("ran", os.getpid(), len(groups))
        {last}
"""
REFUSED = "step or pytest.raises(ValueError, dist.all_gather, [torch.ones(1)], torch.ones(1))"
FILES = {
    "broken": """
        import pytest, sys

        assert sys.argv[0] != "pytest", "not in a rank"

        @pytest.mark.ranks(1)
        def test_uncollectable(): pass
    """,
    "fragile": """
        import os, pytest
        from pytest_c10d import Backend

        FRAGILE = Backend("fragile", backend="gloo", teardown=lambda w: w.rank and os._exit(7))
        pytestmark = pytest.mark.ranks(2, isolation="group")

        @pytest.mark.ranks(backend=FRAGILE)
        def test_guilty(): pass

        def test_innocent(): pass

        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_unstable(pid): assert str(pid) != str(os.getpid())
    """,
    "group": DIARY.format(name="group", isolation="group", last="assert step != 2"),
    "none": DIARY.format(name="none", isolation=None, last="assert step != 2"),
    "process": DIARY.format(name="process", isolation="process", last="assert step != 2"),
    "refused": DIARY.format(name="refused", isolation=None, last=REFUSED).replace(
        "ranks(2,", "ranks(2, backend='reference',"
    ),
    "the_end": """
        import pytest

        @pytest.fixture(scope="session")
        def spoilt():
            yield
            raise OSError("at the very end")

        @pytest.mark.ranks(2)
        def test_ranked(spoilt): pass

        def test_plain(): pass
    """,
}


@pytest.fixture(scope="module")
def written(new_project):
    project = new_project()
    for name, text in FILES.items():
        project.write(f"test_{name}.py", text)
    return project


@pytest.fixture(scope="module")
def run(written):
    return written.run("--c10d-isolation=none")


def diary_of(name, project):
    return [json.loads(line) for line in project.read(f"{name}.diary").splitlines()]


@pytest.mark.parametrize(
    ("isolation", "processes", "groups"),
    [
        ("process", [0, 1, 2, 3], [1, 1, 1, 1]),
        ("group", [0, 0, 0, 1], [1, 2, 3, 1]),
        ("none", [0, 0, 0, 1], [1, 1, 1, 1]),
    ],
)
def test_isolation_levels(run, written, isolation, processes, groups):
    outcomes = [run[f"test_{isolation}[gloo-2-{step}]"].outcome for step in range(4)]
    assert outcomes == ["passed", "passed", "failed", "passed"]
    diary = diary_of(isolation, written)
    ran = [entry[1:] for entry in diary if entry[0] == "ran"]
    pids = list(dict.fromkeys(pid for pid, _ in ran))
    assert [pids.index(pid) for pid, _ in ran] == processes
    assert [count for _, count in ran] == groups
    assert sum(entry[0] == "torn down" for entry in diary) == 2 * len(pids)


@needs_fork
def test_ranks_are_replaced_after_a_refused_call(run, written):
    assert run.outcomes_in("test_refused.py") == {"passed"}
    first, *later = [entry[1] for entry in diary_of("refused", written) if entry[0] == "ran"]
    assert len(set(later)) == 1 and first not in later


def test_a_kept_ranks_last_teardown_fails_the_last_test(run):
    assert (run["test_ranked"].outcome, run["test_plain"].outcome) == ("passed", "failed")
    assert "at the very end" in run["test_plain"].text


def test_a_crash_while_destroying_the_group_reaches_its_own_test(run):
    assert run["test_guilty"].outcome == "failed"
    assert "rank 1 exited with code 7 while destroying its groups" in run["test_guilty"].text
    assert run["test_innocent"].outcome == "passed"


def test_what_ranks_cannot_collect_is_an_error(run):
    assert "not in a rank" in run["test_uncollectable"].text


def test_a_parameter_that_ranks_collect_otherwise_is_pytests_own(run):
    assert run["test_unstable"].outcome == "passed"


def test_ranks_are_kept_by_default_and_wide_fixtures_run_once_for_each_world(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch.distributed as dist
        from pytest_c10d import MultiProcessTestCase

        def note(what):
            if dist.get_rank() == 0:
                with open("diary", "a") as file:
                    print(what, os.getpid(), file=file)

        @pytest.fixture(scope="session")
        def size():
            dist.barrier()
            note("fixture")
            return dist.get_world_size()

        @pytest.mark.ranks(2)
        def test_with_none():
            note("test")

        @pytest.mark.parametrize("again", range(2))
        @pytest.mark.ranks(2, 3)
        def test_with_it(world, size, again):
            assert size == world.size
            note("test")

        class TestFresh(MultiProcessTestCase):
            backend = "gloo"

            def test_it(self):
                note("fresh")
        """,
    )
    project.run().assert_all_passed(6)
    whats, pids = zip(*map(str.split, project.read("diary").splitlines()), strict=True)
    assert (whats.count("fixture"), whats.count("test")) == (2, 5)
    assert (len(set(pids[:-1])), len(set(pids))) == (2, 3)


def test_a_known_failure_does_not_cost_the_kept_ranks(project):
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_c10d import KnownFailure

        RAN = []

        @pytest.mark.ranks(1)
        class TestIt:
            known_failures = [KnownFailure("test_known", "on purpose", kind="wrong")]

            def test_before(self): RAN.append("before")
            def test_known(self): assert RAN
            def test_after(self): assert RAN == ["before"]
        """,
    )
    assert list(project.run().outcomes().values()) == ["passed", "xfailed", "passed"]


def test_a_kept_group_gives_way_to_another_in_the_same_processes(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch, torch.distributed as dist

        WORLDS = [(3, "none"), (2, "none"), (2, "group"), (3, "none")]

        @pytest.mark.parametrize(
            "level",
            [
                pytest.param(level, marks=pytest.mark.ranks(size, isolation=level), id=str(n))
                for n, (size, level) in enumerate(WORLDS)
            ],
        )
        def test_it(world, level):
            dist.all_reduce(total := torch.ones(1))
            assert total.item() == world.size
            open(f"{os.getpid()}.pid", "w").close()
        """,
    )
    project.run().assert_all_passed(4)
    assert len(list(project.folder.glob("*.pid"))) == 3


@pytest.mark.parametrize("how", ["eager", pytest.param("compiled", marks=pytest.mark.exhaustive)])
def test_kept_ranks_forget_the_last_tests_mesh(project, how):
    if how == "compiled" and sys.platform == "win32":
        pytest.skip("torch.compile is not tried on Windows")
    project.write(
        "test_it.py",
        """
        import pytest, torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        def total(tensor):
            return tensor.sum().full_tensor()

        @pytest.mark.ranks(4, isolation="group")
        @pytest.mark.parametrize("groups_before", [0, 2])
        @pytest.mark.parametrize("how", ["eager", "compiled"])
        def test_sum(world, how, groups_before):
            for _ in range(groups_before):
                dist.new_group()
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", how))[how]
            tensor = DTensor.from_local(torch.tensor([10.0**world.rank]), mesh, [Shard(0)])
            run = total if how == "eager" else torch.compile(total, backend="aot_eager")
            assert run(tensor).item() == (11 if world.rank < 2 else 1100)
        """,
    )
    project.run("-k", how).assert_all_passed(2)
