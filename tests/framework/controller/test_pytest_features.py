"""pytest as people know it, on ranks."""

import os
import re
import shlex
from xml.etree import ElementTree

import pytest

FEATURE_TESTS = 29
FAILS_ON_ONE = """
    import pytest

    pytestmark = pytest.mark.ranks(2)

    def test_good(): pass
    def test_bad(world): assert world.rank == 0
    def test_after(): pass
"""


@pytest.fixture(scope="module")
def odd_project(new_project):
    return new_project("a folder #1 é").with_all_plugins().add("features")


@pytest.fixture(scope="module")
def run(odd_project, start):
    base = odd_project.temp / "base #2 ü"
    return odd_project.run(start, "--junitxml=junit.xml", f"--basetemp={base}")


def test_fixtures_parameters_and_classes_work(run):
    run.assert_all_passed(FEATURE_TESTS)


def test_the_header_says_how_ranks_start(run, start):
    assert f"c10d: start={start.partition('=')[2]} (chosen by --c10d-start)" in run.output


def test_output_is_labelled_by_rank(run):
    sections = run["test_leaves_traces"].sections
    assert "Captured stdout call\n[rank 0] out of 0\n[rank 1] out of 1\n" in sections
    assert "Captured stderr call\n[rank 0] err of 0\n[rank 1] err of 1\n" in sections


def test_a_warning_is_shown_once(run):
    assert run.output.count("OwnWarning: take care") == 1


def test_junit_has_each_test_once(run, odd_project):
    cases = list(ElementTree.parse(odd_project.folder / "junit.xml").iter("testcase"))
    assert len(cases) == FEATURE_TESTS
    properties = [entry.attrib for case in cases for entry in case.iter("property")]
    assert properties == [{"name": "answer", "value": "42"}]


@pytest.mark.exhaustive
def test_xdist_with_shuffling_and_nothing_new_per_test(project):
    project.with_all_plugins().add("features")
    run = project.run("-n", "2", "--c10d-isolation=none", shuffle=True)
    run.assert_all_passed(FEATURE_TESTS)
    assert "OwnWarning: take care" in run.output


@pytest.mark.exhaustive
def test_exitfirst_then_last_failed_then_the_rerun_command(project):
    project.write("test_it.py", FAILS_ON_ONE)
    first = project.run("-x")
    assert first.outcomes() == {"test_good[gloo-2]": "passed", "test_bad[gloo-2]": "failed"}
    assert "FAILED test_it.py::test_bad[gloo-2] - rank 1: " in first.output
    assert project.run("--lf").outcomes() == {"test_bad[gloo-2]": "failed"}
    command = shlex.split(first["test_bad"].text.rpartition("Reproduce with: pytest")[2])
    assert project.run(*command).outcomes() == {"test_bad[gloo-2]": "failed"}


def test_output_is_live_with_s(project):
    project.write(
        "test_it.py",
        """
        import os, time, pytest

        @pytest.mark.ranks(2)
        def test_waits_to_be_heard(world):
            print(f"hello from {world.rank}")
            while not os.path.exists("heard"):
                time.sleep(0.01)
        """,
    )
    process = project.start("-s", cold=True)
    heard = set()
    for line in process.stdout:
        heard.update(re.findall(r"\[rank (\d)\] hello from \1", line))
        if len(heard) == 2:
            break
    project.write("heard", "")
    project.finish(process).assert_all_passed(1)


def test_other_plugins_and_subtests(project):
    project.write(
        "test_it.py",
        """
        import os, time, pytest, torch.distributed as dist
        from hypothesis import given, settings, strategies as st
        from pytest_c10d import MultiProcessTestCase

        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.timeout(1)
        def test_slow():
            time.sleep(600)

        @pytest.mark.flaky(reruns=1)
        def test_flaky(world):
            if world.rank == 1 and not os.path.exists("tried"):
                open("tried", "w").close()
                assert False

        @settings(deadline=None, max_examples=20)
        @given(st.integers())
        def test_same_examples(number):
            numbers = [None, None]
            dist.all_gather_object(numbers, number)
            assert numbers == [number, number]

        class TestIt(MultiProcessTestCase):
            def test_subtest(self):
                for number in range(3):
                    with self.subTest(number=number):
                        self.assertFalse(number == self.rank == 1)

        def test_flood(world):
            for _ in range(50_000):
                print("x" * 1000)
            print("the end")
            assert world.rank == 0
        """,
    )
    run = project.with_all_plugins().run()
    assert "deadline of 1 s" in run["test_slow"].text
    assert "time.sleep(600)" in run["test_slow"].text
    assert run["test_flaky"].outcome == "passed"
    assert "1 rerun" in run.output
    assert run["test_same_examples"].outcome == "passed"
    assert run["test_subtest"].text.startswith("rank 1 failed in")
    assert len(run.output) < 200_000
    assert "[rank 1] the end" in run.output
    whole = re.findall(r"the whole is in (.*)", run["test_flood"].sections)
    assert [os.path.getsize(path) > 50_000_000 for path in whole] == [True, True]


def test_coverage_counts_every_rank(project, start):
    project.write("library.py", "def pick(n):\n    if n:\n        return 1\n    return 0\n")
    project.write(
        "test_it.py",
        """
        import pytest, library

        @pytest.mark.ranks(2)
        def test_it(world):
            assert library.pick(world.rank) == world.rank
        """,
    )
    run = project.with_all_plugins().run(start, "--cov=library", "--cov-fail-under=100")
    run.assert_all_passed(1)
    assert [path.name for path in project.folder.glob(".coverage*")] == [".coverage"]


def test_expecttest_accepts_once_and_only_what_ranks_agree_on(project):
    path = project.write(
        "test_it.py",
        '''
        import pytest
        from expecttest import assert_expected_inline

        def test_called(run_ranks):
            run_ranks(2, lambda world: assert_expected_inline(str(world.hosts), """"""))

        @pytest.mark.ranks(2)
        def test_lines():
            assert_expected_inline("a\\nb\\n", """""")

        @pytest.mark.ranks(2)
        def test_differs(world):
            assert_expected_inline(str(world.rank), """0""")

        @pytest.mark.ranks(2)
        def test_size(world):
            assert_expected_inline(str(world.size), """""")
        ''',
    )
    accepting = project.run(env={"EXPECTTEST_ACCEPT": "1"})
    assert "the values there differ" in accepting["test_differs"].text
    assert 'str(world.rank), """0""")' in path.read_text()
    assert 'str(world.size), """2""")' in path.read_text()
    assert 'str(world.hosts), """1""")' in path.read_text()
    assert '"""\\\na\nb\n"""' in path.read_text()
