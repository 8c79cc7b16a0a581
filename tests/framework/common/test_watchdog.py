"""The timeout tests on a backend whose watchdog ends the process."""

import pytest

BACKENDS = """
    import dataclasses, os, signal
    from c10d_reference import ReferenceGroup, describe


    class Watchdog(ReferenceGroup):
        def exchange(self, *arguments):
            try:
                return super().exchange(*arguments)
            except RuntimeError:
                self.bite()

        def bite(self):
            os._exit(1)


    class ExitsQuietly(Watchdog):
        def bite(self):
            os._exit(0)


    class Impatient(Watchdog):
        def __init__(self, store, rank, size, timeout):
            super().__init__(store, rank, size, timeout)
            self.calls = 0

        def exchange(self, *arguments):
            self.calls += 1
            if self.calls > 1:
                self.timeout /= 100
            return super().exchange(*arguments)


    class Asleep(Watchdog):
        def __init__(self, store, rank, size, timeout):
            super().__init__(store, rank, size, timeout * 1000)


    def watched(group_class):
        backend = describe(group_class.__name__.lower(), group_class)
        return dataclasses.replace(backend, unsupported=[*backend.unsupported, "timeout_errors"])
"""
TESTS = """
    import dataclasses
    from pytest_c10d.common import AbstractTimeoutTest
    from pytest_c10d.common.timeout import stand_in
    from watchdogs import *

    class TestTimeout(AbstractTimeoutTest):
        backend = {backend}
"""
ALL_ENDINGS = "default_group or dead_peer or never_arrives or (wait_timeout and recv)"


@pytest.fixture
def run(project):
    project.write("watchdogs.py", BACKENDS)

    def run(backend, selection, *, more=""):
        project.write("test_it.py", TESTS.format(backend=backend) + more)
        return project.run("-k", selection)

    return run


def test_watchdog_that_fires_on_time_passes(run):
    run("watched(Watchdog)", ALL_ENDINGS).assert_all_passed(4)


@pytest.mark.exhaustive
def test_child_is_spawned_where_it_cannot_be_forked(run):
    no_fork = "    stand_in._can_fork = lambda world: False\n"
    run("watched(Watchdog)", "never_arrives", more=no_fork).assert_all_passed(1)


@pytest.mark.exhaustive
def test_faulty_watchdogs_fail(run):
    marked = (
        "    import pytest\n    pytest.mark.ranks(backend=[watched(c) for c in {}])(TestTimeout)\n"
    )
    done = run("None", "default_group", more=marked.format("(ExitsQuietly, Impatient, Asleep)"))
    for name, message in [
        ("exitsquietly", "ended the process with status 0"),
        ("impatient", "the watchdog gave up after"),
        ("asleep", "all_reduce is still blocked after"),
    ]:
        result = done[f"test_default_group_timeout[{name}-3]"]
        assert result.outcome == "failed"
        assert message in result.text
