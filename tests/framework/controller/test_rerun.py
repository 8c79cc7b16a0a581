"""The line that begins with "Reproduce with"."""

import shlex
import types

import pytest

from pytest_c10d.controller.telling.rerun import as_typed, rerun_command

OWN_OPTION = """
    def pytest_addoption(parser):
        parser.addoption("--precision")
"""


@pytest.fixture
def line(pytester):
    pytester.makeconftest(OWN_OPTION)

    def line(args):
        config = pytester.parseconfigure("-p", "no:randomly", *shlex.split(args))
        item = types.SimpleNamespace(
            config=config, path=pytester.path / "a.py", nodeid="a.py::it", stash=pytest.Stash()
        )
        return rerun_command(item).replace(" -p no:randomly", "")

    return line


@pytest.mark.parametrize(
    ("typed", "repeated"),
    [
        ("--c10d-rules nccl --c10d-rules=-tags", "--c10d-rules=nccl --c10d-rules=-tags"),
        ("--c10d-require gloo --c10d-adopt", "--c10d-require=gloo --c10d-adopt"),
        ("-Werror -o xfail_strict=true --runxfail", "-W error -o xfail_strict=true --runxfail"),
        ("--precision 'half or so' .", "'--precision=half or so'"),
        ("-xvs -k it -m ranks -n0 --lf --junitxml=j.xml --cov=a", "-s"),
    ],
)
def test_it_has_every_option_that_may_bear_on_the_verdict(line, typed, repeated):
    assert line(typed) == as_typed(["pytest", "a.py::it", *shlex.split(repeated), "--c10d-seed=0"])


def test_it_has_the_options_of_the_environment(line, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--c10d-rules=nccl --c10d-seed=3")
    assert line("") == "pytest a.py::it --c10d-rules=nccl --c10d-seed=3"


def test_a_finding_of_the_rules_comes_again(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(1)
        def test_it():
            dist.all_reduce(torch.tensor([1]), dist.ReduceOp.BOR)
        """,
    )
    text = project.run("--c10d-rules=nccl")["test_it"].text
    again = project.run(*shlex.split(text.rpartition("Reproduce with: pytest")[2]))
    assert "[reduce-op]" in again["test_it"].text
