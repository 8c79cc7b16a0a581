"""Has a rank collect only what it runs, so that its cost does not grow with the suite."""

import glob
import unittest
from collections.abc import Generator

import pytest

from ..._compat import pytest_api
from ...marks import fingerprints
from ...protocol.orders import Selection


class Selector:
    """The plugin of a rank that has a `Selection`."""

    def __init__(self, only: Selection) -> None:
        self._only = only

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        config.args[:] = [str(config.rootpath / self._only.file)] if self._only.file else []
        config.option.pyargs = False
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: object) -> Generator[None, object, object]:
        """Narrows a class of unittest's, whose tests are not offered to the next hook."""
        with pytest.MonkeyPatch.context() as changes:
            if isinstance(collector, pytest.Class) and self._only.names:
                own = f"*.{glob.escape(self._only.names[-1])}"
                changes.setattr(unittest.TestLoader, "testNamePatterns", [own])
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str) -> list[pytest.Item] | None:
        return None if self._only.names is None or name in self._only.names else []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        """Keeps all of a function's cases if the id stands for other parameters in this process."""
        yield
        if self._only.case:
            name, fingerprint = self._only.case
            calls = pytest_api.planned_calls(metafunc)
            named = (call for call in calls if f"{metafunc.definition.name}[{call.id}]" == name)
            calls[:] = [call for call in named if fingerprints.fits(call, fingerprint)] or calls
