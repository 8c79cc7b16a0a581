"""What a release's manual showed stays. releases/ has a record of each, made by running this file.

`python tests/framework/test_release.py > releases/COMMIT.json` adds one. It also has the names of
the bases' tests, since the manual has users write those in their known failures.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import pytest_c10d
from pytest_c10d import common
from pytest_c10d.cli.main import main

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).with_name("releases").glob("*.json"))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
KEYWORDS = {
    "backend": "gloo",
    "timeout": 60,
    "init": True,
    "isolation": "group",
    "env": {"A": "b"},
    "diagnose": True,
}
REPORTED = f"""
import pytest

@pytest.mark.ranks(1, **{KEYWORDS})
@pytest.mark.parametrize("operation, dtype, reduce_op", [("all_reduce", "int8", "SUM")])
@pytest.mark.xfail(reason="so that it has every key")
def test_it(world, operation, dtype, reduce_op):
    assert False
"""
BASES = """
from pytest_c10d import common

for name in common.__all__:
    globals()["Test" + name] = type("Test" + name, (getattr(common, name),), {})
"""
SKIP_ALL = """
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.skip)
"""


def arguments(function):
    """Each as its kind, its name and its default."""
    return [
        [it.kind.name, it.name, None if it.default is it.empty else repr(it.default)]
        for it in inspect.signature(function).parameters.values()
        if not it.name.startswith("_")
    ]


def public_api():
    api = {}
    for module in (pytest_c10d, common):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            api[path] = None
            if dataclasses.is_dataclass(value) and isinstance(value, type):
                api[path] = arguments(value)
            if isinstance(value, type):
                api |= {f"{path}.{member}": described for member, described in members(value)}
    return api | api_of_run_ranks()


def api_of_run_ranks():
    """The fixture's methods, which were public before their class was."""
    try:
        from pytest_c10d.run_ranks.fixture import RunRanks
    except ImportError:
        # The first release has no such fixture.
        return {}
    methods = {"": arguments(RunRanks.__call__), **dict(members(RunRanks))}
    return {f"fixture:run_ranks.{name}".rstrip("."): given for name, given in methods.items()}


def members(cls):
    for base in cls.__mro__:
        for name, value in vars(base).items() if "pytest_c10d" in base.__module__ else ():
            if not name.startswith("_") and name != "pytestmark":
                is_method = inspect.isfunction(value) and not name.startswith("test")
                yield name, arguments(value) if is_method else None


def code_in_the_manual(root):
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*/README.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def shown(api, code):
    # In any letter case, since the manual shows a World as the fixture `world`.
    words = set(re.findall(r"\w+", code.lower()))
    parts = {path: path.partition(":")[2].lower().split(".") for path in api}
    return {
        path: described
        for path, described in api.items()
        if words.issuperset(parts[path]) and not parts[path][-1].startswith("test_")
    }


def imports_in(code):
    lines = re.findall(r"^from (pytest_c10d\S*) import (.*)", code, re.MULTILINE)
    return sorted({f"{module}:{name}" for module, names in lines for name in names.split(", ")})


def resolve(path):
    """A name in a module, which may itself be a module."""
    return pkgutil.resolve_name(path.replace(":", "."))


def in_a_new_python(folder, *args):
    command = [sys.executable, "-m", "pytest", "-p", "no:randomly", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600).stdout


def command_flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    listed = text.getvalue().partition("Other arguments")[0]
    flags = re.findall(r"(?:^  |, )(--?[a-z][a-z0-9-]*)", listed, re.MULTILINE)
    # Those go on to pytest, and are among its options.
    return [" ".join([*command, flag]) for flag in flags if not flag.startswith("--c10d-")]


def names(folder, run_pytest):
    """Everything that is pinned by its name alone, by topic."""
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_it.py").write_text(REPORTED)
    usage, markers = run_pytest("--help"), run_pytest("--markers")
    fixtures = run_pytest("--fixtures")
    foreign = run_pytest("--markers", "-p", "no:pytest_c10d")
    run_pytest("--c10d-report=it.json")
    report = json.loads((folder / "it.json").read_text())

    (folder / "test_it.py").write_text(BASES)
    (folder / "conftest.py").write_text(SKIP_ALL)
    run_pytest("--c10d-report=bases.json", "--import-mode=importlib")
    tests = json.loads((folder / "bases.json").read_text())["tests"]

    mark = r"^@pytest\.mark\.(\w+)"
    found = {
        "options": re.findall(r"^  (--c10d-[\w-]+)", usage, re.MULTILINE),
        "ini": re.findall(r"^  (c10d_\w+) \(", usage, re.MULTILINE),
        "markers": set(re.findall(mark, markers, re.M)) - set(re.findall(mark, foreign, re.M)),
        "keywords": re.findall(r"(\w+)=", re.search(r"mark\.ranks\((.*?)\)", markers)[1]),
        "fixtures": re.findall(r"^(\w+) (?:\[.*\] )?-- .*pytest_c10d", fixtures, re.MULTILINE),
        "commands": [
            flag
            for command in ("", "check", "discover", "doctor", "fuzz", "report", "run")
            for flag in command_flags(*command.split())
        ],
        "report": [
            f"version={report['version']}",
            *report,
            *(f"{part}.{key}" for part in ("environment", "totals") for key in report[part]),
            *(f"tests.{key}" for key in report["tests"][0]),
        ],
        "tests and their areas": [
            f"{re.search(r'::Test([^[]*)', test['id'])[1]} in {test['area']}" for test in tests
        ],
    }
    return {topic: sorted(set(entries)) for topic, entries in found.items()}


def record():
    code = code_in_the_manual(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        api = shown(public_api(), code)
        found = names(Path(folder), functools.partial(in_a_new_python, folder))
        return {"api": api, "imports": imports_in(code), "names": found}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def todays_names(new_project):
    project = new_project().with_all_plugins()
    return names(project.folder, lambda *args: project.run(*args).output)


def test_public_names_and_their_arguments(release):
    today = public_api()
    assert sorted(set(release["api"]) - set(today)) == []
    for name, old in release["api"].items():
        new = today[name] or []
        by_position = [argument for argument in old or () if argument[0] in BY_POSITION]
        assert new[: len(by_position)] == by_position, name
        assert [argument for argument in old or () if argument not in new] == [], name
        added = [argument for argument in new if argument not in (old or new)]
        # Tests do not make a World, so it may gain fields.
        assert name == "pytest_c10d:World" or all(it[2] is not None for it in added), name


def test_what_the_manuals_examples_import(release):
    for path in release["imports"]:
        assert resolve(path) is not None, path


def test_options_markers_commands_report_keys_and_the_bases_tests(release, todays_names):
    lost = {topic: set(old) - set(todays_names[topic]) for topic, old in release["names"].items()}
    assert {topic: sorted(gone) for topic, gone in lost.items() if gone} == {}


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
