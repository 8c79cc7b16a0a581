"""The package as users get it: built, installed elsewhere, and used as the manual shows.

In a page, a `python` block is a file, named in its first line. A `diff` block edits the saved file
that has its old lines. A `console` block is a command and its output, where `...` is any text.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="the new environment is made of symlinks"
)


def attempt(*command, cwd=None):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST_"))}
    return subprocess.run(
        [*map(str, command)],
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )


def run(*command, cwd=None):
    done = attempt(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout
    return done.stdout


def is_a_plugin(entry):
    """Tells whether this is the metadata of a pytest plugin that the wheel does not depend on."""
    points = entry / "entry_points.txt"
    return points.exists() and "[pytest11]" in points.read_text() and "xdist" not in entry.name


def new_environment(folder):
    """Sees this environment's torch and pytest, but not its editable installs or other plugins."""
    venv.create(folder)
    python = folder / "bin" / "python"
    locate = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(run(python, "-c", locate).strip())
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "c10d" not in entry.name and entry.name != "__pycache__" and not is_a_plugin(entry):
            (packages / entry.name).symlink_to(entry)
    return python


def install(python, *requirements):
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", *requirements)


def wheel_of(source, folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    [wheel] = folder.glob("*.whl")
    return wheel


def edit(folder, lines):
    old = "".join(line[1:] for line in lines if not line.startswith("+"))
    new = "".join(line[1:] for line in lines if not line.startswith("-"))
    [path] = [path for path in folder.glob("*.py") if old in path.read_text("utf-8")]
    path.write_text(path.read_text("utf-8").replace(old, new), encoding="utf-8")


def shows(output, shown):
    """Tells whether the output has each piece of the shown text, in order."""
    for piece in filter(None, map(str.strip, shown.split("..."))):
        _, found, output = output.partition(piece)
        if not found:
            return False
    return True


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A new environment that has this project's wheel."""
    folder = tmp_path_factory.mktemp("installed")
    python = new_environment(folder / "environment")
    install(python, wheel_of(ROOT, folder / "wheel"))
    return python


@pytest.mark.parametrize(
    "page",
    [
        "docs/tutorials/backend.md",
        "docs/tutorials/script.md",
        "docs/tutorials/tests.md",
        pytest.param("README.md", marks=pytest.mark.exhaustive),
    ],
)
def test_a_page_works_as_written(python, tmp_path, page):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert "console" in dict(blocks)
    for language, text in blocks:
        first, _, shown = text.partition("\n")
        if language == "python":
            (tmp_path / first.removeprefix("# ")).write_text(text, encoding="utf-8")
        elif language == "diff":
            edit(tmp_path, text.splitlines(keepends=True))
        elif language == "console":
            program, *arguments = shlex.split(first.removeprefix("$ "))
            start = ["-m", "pytest"] if program == "pytest" else [python.with_name(program)]
            done = attempt(python, *start, *arguments, cwd=tmp_path)
            assert shows(done.stdout, shown), f"{text}\nis not what it printed:\n{done.stdout}"
            assert done.returncode == bool(re.search("FAILED|1 failed", shown)), done.stdout


@pytest.fixture
def elsewhere(tmp_path):
    folder = tmp_path / "some project"
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (folder / "conftest.py").write_text("raise RuntimeError('this folder was read')\n")
    return folder


@pytest.mark.exhaustive
def test_the_wheel_checks_gloo_and_a_backend_from_an_entry_point(python, tmp_path, elsewhere):
    install(python, wheel_of(ROOT / "examples" / "reference_backend", tmp_path / "theirs"))

    located = run(python, "-c", "import pytest_c10d; print(pytest_c10d.__file__)", cwd=elsewhere)
    assert Path(located.strip()).is_relative_to(python.parents[1])
    assert Path(located.strip()).with_name("py.typed").exists()
    for backend in ("gloo", "reference"):
        command = (python.with_name("c10d-test"), "check", backend, "-k", "test_barrier")
        assert " passed" in run(*command, cwd=elsewhere)
    assert sorted(path.name for path in elsewhere.iterdir()) == ["conftest.py", "pytest.ini"]


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a clone")
@pytest.mark.exhaustive
def test_a_git_url_installs(tmp_path, elsewhere):
    python = new_environment(tmp_path / "environment")
    install(python, f"git+{ROOT.as_uri()}")
    command = (python.with_name("c10d-test"), "check", "gloo", "-k", "test_barrier")
    assert " passed" in run(*command, cwd=elsewhere)
