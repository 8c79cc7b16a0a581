"""Options as people type them."""

import sys

import pytest

from pytest_c10d.backends import registry
from pytest_c10d.marks.options import SETTINGS


@pytest.fixture
def read(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def read(*args, ini=None, toml=None):
        if toml is not None and "ini_options" not in toml and pytest.version_tuple < (9,):
            pytest.skip("this pytest has no native TOML")
        if toml is not None:
            pytester.makepyprojecttoml(toml if toml.startswith("[") else f"[tool.pytest]\n{toml}")
        if ini is not None:
            pytester.makeini(f"[pytest]\n{ini}")
        return pytester.parseconfigure("-p", "pytest_c10d.plugin", *args).stash[SETTINGS]

    return read


LISTS = {
    "gloo,nccl": ("gloo", "nccl"),
    "Gloo , NCCL,": ("gloo", "nccl"),
    "gloo nccl gloo": ("gloo", "nccl"),
    "cpu:gloo,cuda:nccl": ("cpu:gloo,cuda:nccl",),
    "gloo cpu:gloo, CUDA:nccl": ("gloo", "cpu:gloo,cuda:nccl"),
    "mine:FAST,gloo,mine:Slow": ("mine:FAST", "gloo", "mine:Slow"),
}


@pytest.mark.parametrize("text", LISTS)
@pytest.mark.parametrize("where", ["option", "ini", "toml text", "toml list"])
def test_lists_of_backends(read, text, where):
    settings = {
        "option": lambda: read("--c10d-backend", text),
        "ini": lambda: read(ini=f"c10d_backend = {text}"),
        "toml text": lambda: read(toml=f'c10d_backend = "{text}"'),
        "toml list": lambda: read(toml=f'c10d_backend = ["{text}"]'),
    }[where]()
    assert settings.backends == LISTS[text]


def test_lists_of_requirements(read):
    assert read("--c10d-require=gloo, nccl = 2").required == {"gloo": None, "nccl": 2}


@pytest.mark.parametrize("table", ["tool.pytest", "tool.pytest.ini_options"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_toml_values(read, table, quote):
    values = {"timeout": 1.5, "start_timeout": 30, "max_ranks": 4, "seed": 0}
    values |= {"diagnose": "false", "adopt": "true", "share_gpu": "false"}
    lines = (f"c10d_{name} = {quote}{value}{quote}" for name, value in values.items())
    got = read(toml="\n".join([f"[{table}]", *lines]))
    assert (got.timeout, got.start_timeout, got.max_ranks, got.seed) == (1.5, 30, 4, 0)
    assert (got.diagnose, got.adopt, got.share_gpu) == (False, True, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('c10d_backend = "cpu:gloo,nccl"', "put a space and no comma between backends"),
        ('c10d_backend = ","', "cannot be empty"),
        ("c10d_timeout = true", "give a number of seconds"),
        ("c10d_timeout = 1e300", "give a number of seconds"),
        ("c10d_timeout = [1, 2]", "give a number of seconds"),
        ("c10d_start_timeout = 1e-9", "give a number of seconds"),
        ("c10d_max_ranks = 2.5", "give a whole number from 1 up"),
        ("c10d_seed = -1", "give a whole number from 0 up"),
        (f'c10d_seed = "{"9" * 5000}"', "and at most"),
        ('c10d_adopt = "perhaps"', "choose from on, off"),
    ],
    ids=lambda text: text[:30],
)
def test_absurd_values_are_refused(read, line, message):
    with pytest.raises(pytest.UsageError, match=message) as caught:
        read(toml=line)
    assert line.split()[0] in str(caught.value)
    assert len(str(caught.value)) < 500


def test_lists_in_a_marker_and_of_reports(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.ranks(1, backend="gloo, mpi", isolation="Group")
        def test_it(): pass

        def test_huge():
            raise ValueError("x" * 10**6)
        """,
    )
    run = project.run("--c10d-report=a,b.json, c.md")
    assert list(run.outcomes().values()) == ["passed", "skipped", "failed"]
    assert len(str(project.read("a,b.json"))) < 50_000
    assert project.read("c.md")


def test_each_value_of_the_rules_changes_what_came_before(read):
    every = read("--c10d-rules=nccl").rules
    assert read("--c10d-rules=nccl", "--c10d-rules=-tags").rules == every - {"tags"}
    assert read("--c10d-rules=nccl", "--c10d-rules=off").rules is None
    assert read("--c10d-rules=-tags", ini="c10d_rules = nccl").rules == every - {"tags"}


def test_every_setup_hook_is_called(read, pytester):
    pytester.makepyfile(
        hooks="called = []\na, b, c = (lambda n=n: called.append(n) for n in 'abc')"
    )
    pytester.syspathinsert()
    setup = read("--c10d-setup=hooks:a", "--c10d-setup", "hooks:b, hooks:c").setup
    registry.resolve("gloo", setup).setup()
    assert sys.modules["hooks"].called == ["a", "b", "c"]
