"""Makes a rank collect only the tests that it runs, so its cost does not grow with the suite."""

import glob
import unittest
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ..._compat import pytest_api
from ...marks import fingerprints
from ...marks.identity import place_of
from ...protocol.orders import Selection


class Selector:
    """The plugin that applies a rank's `Selection`."""

    def __init__(self, only: Selection) -> None:
        self._only = only

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        """Narrows the run's arguments to the selected files."""
        config = session.config
        if self._only.files is not None:
            config.args[:] = [str(config.rootpath / file) for file in self._only.files]
            config.option.pyargs = False
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: object) -> Generator[None, Any, Any]:
        """Collects only the selected names of a module or a class.

        The other tests are made to look like helpers, which every plugin allows for.
        """
        if self._only.names is None or not isinstance(collector, pytest.Module | pytest.Class):
            return (yield)
        wanted = self._only.names.get(place_of(collector), ())

        def narrowed(is_a_test: Callable[[object, str], bool]) -> object:
            return lambda value, name: name in wanted and is_a_test(value, name)

        with pytest.MonkeyPatch.context() as changes:
            for method in ("istestfunction", "istestclass"):
                changes.setattr(collector, method, narrowed(getattr(collector, method)))
            patterns = [f"*.{glob.escape(name)}" for name in wanted]
            changes.setattr(unittest.TestLoader, "testNamePatterns", patterns)
            report = yield
        report.result = [
            node
            for node in report.result
            if not isinstance(node, pytest.Class) or place_of(node) in self._only.names
        ]
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        """Keeps only the selected case of a parametrized function.

        It keeps all cases if the selected id stands for other parameters in this process.
        """
        yield
        if self._only.case:
            name, fingerprint = self._only.case
            calls = pytest_api.planned_calls(metafunc)
            named = (call for call in calls if f"{metafunc.definition.name}[{call.id}]" == name)
            calls[:] = [call for call in named if fingerprints.fits(call, fingerprint)] or calls
