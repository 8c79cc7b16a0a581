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
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    return factory.getbasetemp()


def default_base_temp(config: pytest.Config) -> Path:
    """What it would be without --basetemp."""
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    if factory._given_basetemp:
        factory = copy.copy(factory)
        factory._given_basetemp = factory._basetemp = None
    return factory.getbasetemp()


def move_base_temp(config: pytest.Config, folder: Path) -> None:
    """Have `tmp_path` made under a folder, which is itself made at first use."""
    factory = config._tmp_path_factory  # type: ignore[attr-defined]
    factory._given_basetemp, factory._basetemp = folder, None


def tear_down_for(session: pytest.Session, next_item: pytest.Item | None) -> None:
    """Finish the fixtures that `next_item` does not share."""
    session._setupstate.teardown_exact(next_item)


def around_fixtures(session: pytest.Session, wrap: Callable[[Any], Any]) -> None:
    """Wraps the two methods in which every fixture is set up or torn down."""
    state = session._setupstate
    vars(state).update(setup=wrap(state.setup), teardown_exact=wrap(state.teardown_exact))


def has_wider_fixtures(item: pytest.Item) -> bool:
    """Tells whether some of the project's own set-up for the item outlives it."""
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
    """Keeps pytest from warning that it cannot rewrite a plugin's package, if that is preloaded."""
    AssertionRewritingHook._warn_already_imported = lambda *_: None  # type: ignore[method-assign]


def renew_request(item: pytest.Item) -> None:
    """Free the item's fixture values, and make it ready to run again."""
    item._initrequest()  # type: ignore[attr-defined]


def fixture_definitions(item: Any, name: str) -> Sequence[Any]:
    """Those of a name that the item is known to need. The last overrides the rest."""
    info = getattr(item, "_fixtureinfo", None)
    return info.name2fixturedefs.get(name, ()) if info else ()


def requested_names(item: Any) -> Sequence[str]:
    """The fixtures that the item itself asks for, or gets automatically."""
    return tuple(item._fixtureinfo.initialnames)


def fixture_value(item: Any, name: str) -> object:
    __tracebackhide__ = True
    return item._request.getfixturevalue(name)


def replace_fixture(item: Any, definition: Any, function: Callable[[], object]) -> None:
    """Also ends the value that it has, and what depends on that."""
    definition.finish(item._request)
    definition.func, definition.argnames = function, ()


def evaluated_xfail(item: pytest.Item) -> Any:
    """The xfail mark whose condition holds, with `reason` and `raises`, or None."""
    return item.stash.get(xfailed_key, None)


def forget_xfail(item: pytest.Item) -> None:
    """Keep pytest from judging a report that has been judged already."""
    item.stash[xfailed_key] = None


def redirect_terminal(config: pytest.Config, file: Any) -> Any:
    """Gives the file that it wrote to until now, if there is a terminal."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        before, reporter._tw._file = reporter._tw._file, file
        return before
    return None


@contextmanager
def at_the_terminal(config: pytest.Config) -> Iterator[None]:
    """Lifts capturing, that of stdin too."""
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
    """Keep some plugins from hearing that the session ends, and from summing it up."""
    for hook in (config.hook.pytest_sessionfinish, config.hook.pytest_terminal_summary):
        for plugin in {id(one.plugin): one.plugin for one in hook.get_hookimpls()}.values():
            if of(plugin):
                hook._remove_plugin(plugin)


def drop_coverage_report(config: pytest.Config) -> None:
    """pytest-cov writes it at the end of the test loop."""
    if coverage := config.pluginmanager.get_plugin("_cov"):
        coverage._disabled = True


def stand_in_for_a_worker(config: pytest.Config) -> SimpleNamespace:
    """Gives what xdist's hooks get as the `node` of its first worker."""
    given = {"workerid": "gw0", "workercount": 1, "testrunuid": uuid.uuid4().hex}
    given["mainargv"] = sys.argv
    return SimpleNamespace(config=config, gateway=SimpleNamespace(id="gw0"), workerinput=given)


def input_for_a_worker(config: pytest.Config) -> dict[str, Any]:
    """What xdist would give its first worker, with what `pytest_configure_node` hooks add."""
    node = stand_in_for_a_worker(config)
    if hasattr(config.hook, "pytest_configure_node"):
        coverage = [config.pluginmanager.get_plugin("_cov")]
        config.pluginmanager.subset_hook_caller("pytest_configure_node", coverage)(node=node)
    return dict(node.workerinput)


def become_a_worker(config: pytest.Config, given: dict[str, Any]) -> None:
    """Look like a worker of xdist to all but pytest-cov, whose workers report through xdist."""
    vars(config).update(workerinput=given, workeroutput={})
    if coverage := config.pluginmanager.get_plugin("_cov"):
        coverage._is_worker = lambda session: False


def raw_ini_value(config: pytest.Config, name: str) -> object:
    """As the file has it. `getini` takes one TOML type for each option, and refuses the rest."""
    values = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    return getattr(values[name], "value", values[name])


def options_in(config: pytest.Config, args: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each option among the arguments: its name in `config.option`, and the words that give it."""
    found: list[tuple[str, list[str]]] = []

    class Note(argparse.Action):
        """Keeps the option as it was given, in place of acting on it."""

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
    """One for each test that the function will become, with `id`, `params` and `marks`."""
    return metafunc._calls


def with_parameter(call: Any, name: str, value: object) -> Any:
    """A planned call with this value, whose `repr` replaces the old one's in the id, or leads."""
    ids = list(call._idlist)
    old = repr(call.params.get(name))
    spellings = (old, old.encode("unicode_escape").decode()) if name in call.params else ()
    at = next((index for index, text in enumerate(ids) if text in spellings), None)
    ids[slice(0, 0) if at is None else slice(at, at + 1)] = [repr(value)]
    return dataclasses.replace(
        call,
        params={**call.params, name: value},
        indices={**call.indices, name: 0},
        _arg2scope={**call._arg2scope, name: Scope.Function},
        _idlist=ids,
    )


def recorded_errors(item: pytest.Item) -> list[BaseException]:
    """What a unittest case has raised so far, while its `tearDown` is still running."""
    told = [excinfo.value for excinfo in getattr(item, "_excinfo", None) or ()]
    # Python 3.10 tells pytest only once the case has ended.
    outcome = getattr(getattr(item, "instance", None), "_outcome", None)
    return told or [raised[1] for _, raised in getattr(outcome, "errors", ()) if raised]


def log_formatter(config: pytest.Config) -> tuple[logging.Formatter, int | None] | None:
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return (plugin.formatter, plugin.log_level) if plugin else None


def join_tracebacks(parts: Sequence[Any], path: str, lineno: int, summary: str) -> Any:
    """One failure representation out of texts and pytest's own representations."""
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
    """`at_item` puts the test's own location in the summary, as a skip mark does."""
    return pytest.skip.Exception(reason, _use_item_location=at_item)


def drop_frames_with_no_line(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    """Python can deliver a signal at a jump that has no line, and pytest crashes on showing it."""
    excinfo.traceback = excinfo.traceback.filter(
        lambda entry: entry._rawentry.tb_lineno not in (None, -1)
    )


def run_phase(item: pytest.Item, when: Any, **arguments: object) -> pytest.TestReport:
    """Gives its report, which nobody has been told of."""
    return call_and_report(item, when, log=False, **arguments)


def run_amended(item: Any, nextitem: Any, amend: Callable[[pytest.TestReport], None]) -> None:
    """Runs a test as pytest does, but lets `amend` have each report before it is logged."""

    def run(when: str, **arguments: object) -> bool:
        amend(report := run_phase(item, when, **arguments))
        item.ihook.pytest_runtest_logreport(report=report)
        return report.passed

    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    if run("setup"):
        run("call")
    run(
        "teardown",
        nextitem=None if item.session.shouldfail or item.session.shouldstop else nextitem,
    )
    if isinstance(item, pytest.Function):
        renew_request(item)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def run_by_another_plugin(item: pytest.Item, nextitem: Any, asking: object) -> bool:
    """Lets a plugin such as pytest-rerunfailures run the test, if one wants to."""
    for one in reversed(item.ihook.pytest_runtest_protocol.get_hookimpls()):
        if not (
            one.wrapper or one.hookwrapper or one.plugin is asking or one.plugin_name == "runner"
        ):
            given = {"item": item, "nextitem": nextitem}
            if not one.tryfirst and one.function(*map(given.get, one.argnames)):
                return True
    return False


def run_unlogged(item: pytest.Item) -> list[pytest.TestReport]:
    """Runs all its phases, and leaves the fixtures of wider scopes set up."""
    renew_request(item)
    return runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]


def reopen(item: pytest.Item) -> None:
    """For an item that has been torn down: lets the hooks of one more teardown find it set up."""
    with pytest.MonkeyPatch.context() as changes:
        for name in ("setup", "teardown"):
            changes.setitem(vars(item), name, lambda: None)
        renew_request(item)
        run_phase(item, "setup")


@contextmanager
def leaving_no_trace(item: pytest.Item) -> Iterator[None]:
    """The item has no output and no properties inside, and has its own again after."""
    lists: tuple[list[Any], ...] = (item._report_sections, item.user_properties)
    kept = list(map(list, lists))
    for one in lists:
        one.clear()
    try:
        yield
    finally:
        for one, entries in zip(lists, kept, strict=True):
            one[:] = entries
