"""Seeded faults: backends that are broken on purpose, each with the test that must catch it.

    @pytest.mark.caught_by(AbstractCommTest, "test_collective[3-broadcast]")
    class AlwaysFromRankZero(ReferenceGroup): ...

The name is the test's id without the backend. That test must fail on the class in the way that
`kind=` says ("wrong" by default), which shows as xfailed, and pass on the unbroken backend.
The second half is exhaustive, and the root conftest.py gives CI a third of the faults.

For a fault that is not in a process group, mark a subclass of the base that has it built in.
"""

import pytest
from c10d_reference import REFERENCE, ReferenceGroup, describe

from pytest_c10d import KnownFailure


def pytest_configure(config):
    config.addinivalue_line("markers", "caught_by(base, test, kind=): a seeded fault")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name, obj):
    if isinstance(obj, type):
        marks = [mark for mark in vars(obj).get("pytestmark", ()) if mark.name == "caught_by"]
        if marks:
            yield
            [mark] = marks
            classes = _classes_for(collector, obj, *mark.args, **mark.kwargs)
            if any(mark.name == "exhaustive" for mark in obj.pytestmark):
                classes[-1].add_marker("exhaustive")
            return classes
    made = yield
    wanted = getattr(getattr(collector, "cls", None), "only_test", None)
    if wanted is None or not isinstance(made, list):
        return made
    label = f"{getattr(collector.cls, 'backend', None)}-"
    kept = [item for item in made if item.name.replace(f"[{label}", "[") == wanted]
    assert kept, f"{collector.name}: there is no {wanted} among {[item.name for item in made]}"
    return kept


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and hasattr(item.cls, "only_test") and "unsupported" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"A skip catches nothing: {report.longrepr}"
    return report


def _classes_for(module, fault, base, test, kind="wrong"):
    reason = (fault.__doc__ or fault.__name__).strip()
    expected = [KnownFailure(test.partition("[")[0], reason, kind=kind)]
    if not issubclass(fault, ReferenceGroup):
        return [_only(module, f"Test{fault.__name__}", fault, test, known_failures=expected)]
    backend = describe(fault.__name__.lower(), fault)
    unbroken = _only(module, f"TestWithout{fault.__name__}", base, test, backend=REFERENCE)
    unbroken.add_marker("exhaustive")
    return [
        unbroken,
        _only(
            module, f"Test{fault.__name__}", base, test, backend=backend, known_failures=expected
        ),
    ]


def _only(module, name, base, test, **attributes):
    function = test.partition("[")[0]
    assert hasattr(base, function), f"{base.__name__} has no {function}"
    hidden = {other: None for other in dir(base) if other.startswith("test") and other != function}
    setattr(module.obj, name, type(name, (base,), {**hidden, **attributes, "only_test": test}))
    return pytest.Class.from_parent(module, name=name)
