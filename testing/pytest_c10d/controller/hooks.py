"""The hooks that every pytest run has. The code that runs ranks is imported only when needed."""

import contextlib
import functools
import os
import sys
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import Misuse
from ..marks import gates, marker
from ..marks.identity import MADE_OF
from ..marks.options import SETTINGS
from ..protocol.orders import XDIST_VARIABLES, Environment

if TYPE_CHECKING:
    from .controller import Controller


class Hooks:
    """The plugin that hands a pytest run's ranked tests to the `Controller`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: list[pytest.Function] = []
        self._not_deselected: set[pytest.Item] = set()
        self.current: pytest.Item | None = None
        """The test that is being set up, called or torn down."""
        self.environment = dict(os.environ)
        """The environment variables as they were after collection."""

    @functools.cached_property
    def controller(self) -> "Controller":
        """Returns the run's `Controller`, which is imported and registered on first use."""
        from .controller import Controller

        made = Controller(
            self._config,
            self._environment_at_start,
            self._path_at_start,
            self._set_while_collecting,
        )
        self._config.pluginmanager.register(made, "c10d-controller")
        return made

    def changed_variables(self) -> Environment:
        """Returns the variables that a rank must set or remove to match this process as it is now.

        They cover what differs from the start of the session, and what differs from the end of
        collection, so the rank matches both before and after it collects.
        """
        earlier = (self._environment_at_start, self.environment)
        names = {name for one in earlier for name, _ in one.items() ^ os.environ.items()}
        names |= XDIST_VARIABLES.keys() - os.environ.keys()
        return tuple(
            (name, os.environ.get(name)) for name in sorted(names - {"PYTEST_CURRENT_TEST"})
        )

    def _set_while_collecting(self) -> dict[str, str]:
        return dict(self.environment.items() - self._environment_at_start.items())

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        self._environment_at_start = dict(os.environ)
        self._path_at_start = [os.path.abspath(entry) for entry in sys.path]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str) -> Generator[None, Any, Any]:
        """Records every case of a test, even when the command line picks one case by its id."""
        made = yield
        several = made if isinstance(made, list) else [made]
        for node in filter(None, several):
            node.stash[MADE_OF] = name
        self._collected += [item for item in several if isinstance(item, pytest.Function)]
        return made

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._not_deselected.add(item)
        if isinstance(item, pytest.Function) and marker.is_testcase(item):
            # unittest's ids cannot hold parameters, but -k can still match them.
            with contextlib.suppress(Misuse):
                item.extra_keyword_matches.add(marker.case_of(item).label)
            self._collected.append(item)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._not_deselected.difference_update(items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.environment = dict(os.environ)
        if any(map(marker.uses_ranks, session.items)):
            self.controller.mind_session_hooks(session)
            # A plugin may take a test out of the list, and still run it.
            self.controller.keep_ranks_for(self._not_deselected.union(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Passes on, in xdist's controller, the output that a worker's ranks have handed over."""
        if outputs := getattr(node, "workeroutput", {}).get("c10d_ranks"):
            from ..session_state.receiver import tell_listeners

            tell_listeners(self._config, outputs)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Checks the backend options and the known failures before the first test runs."""
        settings = self._config.stash[SETTINGS]
        tests = [
            t for t in self._collected if marker.is_ranked(t) or hasattr(t.cls, "known_failures")
        ]
        if tests or settings.required or settings.typed_backends or settings.backends != ("gloo",):
            from .admission.requirements import check_run

            check_run(session, tests)
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Makes pytest-timeout's limit a ranked test's deadline, in place of that plugin's timer.

        The report of a missed deadline has the ranks' stacks.
        """
        if marker.is_ranked(item) and (marked := self.controller.take_over(item)):
            marked.outer_timeout = settings.timeout
            return True
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_early(self, item: pytest.Item) -> Generator[None]:
        self.current = item
        if marker.uses_ranks(item):
            self.controller.take_over(item)
        return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Skips or refuses a test that cannot run here.

        This hook runs after pytest has applied its own skip marks, and before the item is set up.
        """
        __tracebackhide__ = True
        has_world = "world" in getattr(item, "fixturenames", ())
        if has_world or marker.uses_ranks(item) or gates.are_on(item):
            self.controller.admit(item)


HOOKS = pytest.StashKey[Hooks]()
