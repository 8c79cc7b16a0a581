"""Every use of pytest's private API. A test in tests/framework/_compat fails if one moves."""

import argparse
import copy
import dataclasses
import importlib
import inspect
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from _pytest._code.code import ExceptionChainRepr, ReprFileLocation, ReprTracebackNative
from _pytest.assertion.rewrite import AssertionRewritingHook
from _pytest.config import default_plugins
from _pytest.fixtures import getfixturemarker
from _pytest.runner import call_and_report, runtestprotocol
from _pytest.scope import Scope
from _pytest.skipping import xfailed_key

from .python_api import NOT_THE_USERS


def base_temp(config: pytest.Config) -> Path:
    """Returns the session's base temp folder, and creates it if need be."""
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    return factory.getbasetemp()


def default_base_temp(config: pytest.Config) -> Path:
    """Returns the base temp folder that the session would have without --basetemp."""
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    if factory._given_basetemp:
        factory = copy.copy(factory)
        factory._given_basetemp = None
        factory._basetemp = None
    return factory.getbasetemp()


def move_base_temp(config: pytest.Config, folder: Path) -> None:
    """Has pytest make each `tmp_path` under `folder`, which is itself made at first use."""
    factory = config._tmp_path_factory  # type: ignore[attr-defined]
    factory._given_basetemp = folder
    factory._basetemp = None


def tear_down_for(session: pytest.Session, next_item: pytest.Item | None) -> None:
    """Tears down the fixtures that `next_item` does not share."""
    session._setupstate.teardown_exact(next_item)


def around_fixtures(session: pytest.Session, wrap: Callable[[Any], Any]) -> None:
    """Wraps the two methods in which every fixture is set up or torn down."""
    state = session._setupstate
    vars(state).update(setup=wrap(state.setup), teardown_exact=wrap(state.teardown_exact))


def has_wider_fixtures(item: pytest.Item) -> bool:
    """Tells whether any of the project's own set-up for an item outlives that item."""
    names = getattr(item, "fixturenames", ())
    return any(
        # pytest turns `setup_module`, `setUpClass` and their like into fixtures.
        name.startswith(("_xunit", "_unittest"))
        or not inspect.getfile(inspect.unwrap(definition.func)).startswith(NOT_THE_USERS)
        for name in names
        for definition in fixture_definitions(item, name)
        if definition.scope != "function"
    )


def import_builtin_plugins() -> None:
    for name in default_plugins:
        importlib.import_module(f"_pytest.{name}")


def accept_imported_plugins() -> None:
    """Keeps pytest from warning that it cannot rewrite a plugin's package that was preloaded."""
    AssertionRewritingHook._warn_already_imported = lambda *_: None  # type: ignore[method-assign]


def renew_request(item: pytest.Item) -> None:
    """Frees the item's fixture values, and makes the item ready to run again."""
    item._initrequest()  # type: ignore[attr-defined]


def fixture_definitions(item: pytest.Item, name: str) -> Sequence[Any]:
    """Returns the definitions of a fixture that the item is known to need, or else none.

    The last definition overrides the rest.
    """
    info = getattr(item, "_fixtureinfo", None)
    return info.name2fixturedefs.get(name, ()) if info else ()


def requested_names(item: Any) -> Sequence[str]:
    """Returns the names of the fixtures that the item itself asks for, or gets automatically."""
    return tuple(item._fixtureinfo.initialnames)


def fixture_value(item: Any, name: str) -> object:
    """Returns the value of a fixture for the item, and sets the fixture up if need be."""
    __tracebackhide__ = True
    return item._request.getfixturevalue(name)


def replace_fixture(item: Any, definition: Any, function: Callable[[], object]) -> None:
    """Has a fixture call `function` instead of its own function.

    The fixture's present value is torn down first, and so are the fixtures that depend on it.
    """
    definition.finish(item._request)
    definition.func = function
    definition.argnames = ()


def evaluated_xfail(item: pytest.Item) -> Any:
    """Returns the xfail mark whose condition holds, with its `reason` and `raises`, or None."""
    return item.stash.get(xfailed_key, None)


def forget_xfail(item: pytest.Item) -> None:
    """Keeps pytest from applying an xfail mark to a report that has been judged already."""
    item.stash[xfailed_key] = None


def redirect_terminal(config: pytest.Config, file: Any) -> Any:
    """Has the terminal reporter write to `file`, and returns the file that it wrote to before.

    Returns None if there is no terminal reporter.
    """
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        before = reporter._tw._file
        reporter._tw._file = file
        return before
    return None


@contextmanager
def at_the_terminal(config: pytest.Config) -> Iterator[None]:
    """Suspends pytest's capturing inside the block, including that of stdin."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.suspend(in_=True)
    try:
        yield
    finally:
        if capture:
            capture.resume()


def silence_terminal(config: pytest.Config) -> None:
    redirect_terminal(config, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def drop_session_end(config: pytest.Config, of: Callable[[object], bool]) -> None:
    """Keeps the plugins that `of` selects from finishing the session and from summing it up."""
    for hook in (config.hook.pytest_sessionfinish, config.hook.pytest_terminal_summary):
        for plugin in {id(one.plugin): one.plugin for one in hook.get_hookimpls()}.values():
            if of(plugin):
                hook._remove_plugin(plugin)


def drop_coverage_report(config: pytest.Config) -> None:
    """Keeps pytest-cov from writing its report, which it does at the end of the test loop."""
    if coverage := config.pluginmanager.get_plugin("_cov"):
        coverage._disabled = True


def stand_in_for_a_worker(config: pytest.Config) -> SimpleNamespace:
    """Returns a stand-in for the `node` that xdist's hooks get for the first worker."""
    given = {"workerid": "gw0", "workercount": 1, "testrunuid": uuid.uuid4().hex}
    given["mainargv"] = sys.argv
    return SimpleNamespace(config=config, gateway=SimpleNamespace(id="gw0"), workerinput=given)


def input_for_a_worker(config: pytest.Config) -> dict[str, Any]:
    """Returns the `workerinput` that xdist would give its first worker.

    The result includes what `pytest_configure_node` hooks add, except for pytest-cov's hook.
    """
    node = stand_in_for_a_worker(config)
    if hasattr(config.hook, "pytest_configure_node"):
        coverage = [config.pluginmanager.get_plugin("_cov")]
        config.pluginmanager.subset_hook_caller("pytest_configure_node", coverage)(node=node)
    return dict(node.workerinput)


def become_a_worker(config: pytest.Config, given: dict[str, Any]) -> None:
    """Makes this process look like a worker of xdist to every plugin but pytest-cov.

    pytest-cov is left out because its workers report through xdist.
    """
    vars(config).update(workerinput=given, workeroutput={})
    if coverage := config.pluginmanager.get_plugin("_cov"):
        coverage._is_worker = lambda session: False


def raw_ini_value(config: pytest.Config, name: str) -> object:
    """Returns an option's value as the configuration file has it.

    `getini` would not do: it takes one TOML type for each option, and refuses the rest.
    """
    values = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    return getattr(values[name], "value", values[name])


def options_in(config: pytest.Config, args: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Returns each option in `args`: its name in `config.option`, and the words that give it."""
    found: list[tuple[str, list[str]]] = []

    class Note(argparse.Action):
        """An action that records an option as it was given, in place of acting on the option."""

        def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
            values = [values] if isinstance(values, str) else values or []
            is_joined = len(values) == 1 and flag.startswith("--")
            found.append((self.dest, [f"{flag}={values[0]}"] if is_joined else [flag, *values]))

    mirror = argparse.ArgumentParser(add_help=False, allow_abbrev=False, fromfile_prefix_chars="@")
    for action in config._parser.optparser._actions:
        if action.option_strings:
            flags = action.option_strings
            mirror.add_argument(*flags, action=Note, dest=action.dest, nargs=action.nargs)
    mirror.parse_known_args(args)
    return found


def has_fixtures(plugin: object) -> bool:
    holder = plugin if inspect.ismodule(plugin) else type(plugin)
    return any(getfixturemarker(inspect.getattr_static(holder, name)) for name in dir(holder))


def planned_calls(metafunc: pytest.Metafunc) -> list[Any]:
    """Returns pytest's own list of the tests that a function will become.

    Each of these planned calls has `id`, `params` and `marks`.
    """
    return metafunc._calls


def with_parameter(call: Any, name: str, value: object) -> Any:
    """Returns a copy of a planned call in which the parameter `name` has this value.

    In the test's id, the value's `repr` replaces that of the old value, or else comes first.
    """
    ids = list(call._idlist)
    old = repr(call.params.get(name))
    spellings = (old, old.encode("unicode_escape").decode()) if name in call.params else ()
    at = next((index for index, text in enumerate(ids) if text in spellings), None)
    if at is None:
        ids.insert(0, repr(value))
    else:
        ids[at] = repr(value)
    return dataclasses.replace(
        call,
        params={**call.params, name: value},
        indices={**call.indices, name: 0},
        _arg2scope={**call._arg2scope, name: Scope.Function},
        _idlist=ids,
    )


def recorded_errors(item: pytest.Item) -> list[BaseException]:
    """Returns what a unittest case has raised so far, even while its `tearDown` is running."""
    told = [excinfo.value for excinfo in getattr(item, "_excinfo", None) or ()]
    # Python 3.10 tells pytest only once the case has ended.
    outcome = getattr(getattr(item, "instance", None), "_outcome", None)
    return told or [raised[1] for _, raised in getattr(outcome, "errors", ()) if raised]


def log_formatter(config: pytest.Config) -> tuple[logging.Formatter, int | None] | None:
    """Returns the formatter and the level of pytest's log capture, or None without that plugin."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return (plugin.formatter, plugin.log_level) if plugin else None


def join_tracebacks(parts: Sequence[Any], path: str, lineno: int, summary: str) -> Any:
    """Joins texts and pytest's own failure representations into one failure representation."""
    crash = ReprFileLocation(path, lineno, summary)
    chain: list[Any] = []
    for part in parts:
        if hasattr(part, "reprtraceback"):
            chain += getattr(part, "chain", [(part.reprtraceback, part.reprcrash, None)])
        else:
            chain.append((ReprTracebackNative([f"\n{part}\n"]), None, None))
    chain[-1] = (chain[-1][0], crash, chain[-1][2])
    return ExceptionChainRepr(chain)


def make_skip(reason: str, *, at_item: bool) -> BaseException:
    """Returns the exception that skips a test.

    With `at_item`, the summary shows the test's own location, as it does for a skip mark.
    """
    return pytest.skip.Exception(reason, _use_item_location=at_item)


def drop_frames_with_no_line(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    """Removes the frames that have no line number from a traceback.

    Python can deliver a signal at a jump that has no line, and pytest crashes on showing its frame.
    """
    excinfo.traceback = excinfo.traceback.filter(
        lambda entry: entry._rawentry.tb_lineno not in (None, -1)
    )


def run_phase(item: pytest.Item, when: Any, **arguments: object) -> pytest.TestReport:
    """Runs one phase of a test, and returns the phase's report without logging it."""
    return call_and_report(item, when, log=False, **arguments)


def run_amended(
    item: pytest.Item, nextitem: pytest.Item | None, amend: Callable[[pytest.TestReport], None]
) -> None:
    """Runs a test as pytest does, but lets `amend` have each report before it is logged."""

    def run(when: str, **arguments: object) -> bool:
        report = run_phase(item, when, **arguments)
        amend(report)
        item.ihook.pytest_runtest_logreport(report=report)
        return report.passed

    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    if run("setup"):
        run("call")
    is_last = item.session.shouldfail or item.session.shouldstop
    run("teardown", nextitem=None if is_last else nextitem)
    if isinstance(item, pytest.Function):
        renew_request(item)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def run_by_another_plugin(item: pytest.Item, nextitem: pytest.Item | None, asking: object) -> bool:
    """Lets a plugin such as pytest-rerunfailures run the test, and tells whether one did.

    The plugin `asking` is passed over, and so are pytest's runner, wrappers and `tryfirst` hooks.
    """
    for one in reversed(item.ihook.pytest_runtest_protocol.get_hookimpls()):
        if not (
            one.wrapper or one.hookwrapper or one.plugin is asking or one.plugin_name == "runner"
        ):
            given = {"item": item, "nextitem": nextitem}
            if not one.tryfirst and one.function(*map(given.get, one.argnames)):
                return True
    return False


def run_unlogged(item: pytest.Item) -> list[pytest.TestReport]:
    """Runs all the phases of a test, and returns their reports without logging them.

    The fixtures of wider scopes stay set up.
    """
    renew_request(item)
    return runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]


def reopen(item: pytest.Item) -> None:
    """Sets a torn-down item up again, so that the hooks of one more teardown find it set up.

    The item's own `setup` and `teardown` methods are not run.
    """
    with pytest.MonkeyPatch.context() as changes:
        for name in ("setup", "teardown"):
            changes.setitem(vars(item), name, lambda: None)
        renew_request(item)
        run_phase(item, "setup")


@contextmanager
def leaving_no_trace(item: pytest.Item) -> Iterator[None]:
    """Hides the item's output and properties inside the block, and restores them afterwards.

    Whatever the block adds to them is dropped.
    """
    lists: tuple[list[Any], ...] = (item._report_sections, item.user_properties)
    kept = list(map(list, lists))
    for one in lists:
        one.clear()
    try:
        yield
    finally:
        for one, entries in zip(lists, kept, strict=True):
            one[:] = entries
