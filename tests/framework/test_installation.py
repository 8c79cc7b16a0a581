"""The package as users get it: built, installed elsewhere, and run from a hostile folder."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"


def run(*command, cwd=None):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST_"))}
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder):
    """Sees this environment's torch and pytest, but not its editable installs or entry points."""
    venv.create(folder)
    python = folder / SCRIPTS / "python"
    locate = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(run(python, "-c", locate).strip())
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "c10d" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return python


def install(python, *requirements):
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", *requirements)


def wheel_of(source, folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture
def elsewhere(tmp_path):
    folder = tmp_path / "some project"
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (folder / "conftest.py").write_text("raise RuntimeError('this folder was read')\n")
    return folder


@pytest.mark.skipif(sys.platform == "win32", reason="the new environment is made of symlinks")
@pytest.mark.exhaustive
def test_the_wheel_checks_gloo_and_a_backend_from_an_entry_point(tmp_path, elsewhere):
    python = new_environment(tmp_path / "environment")
    example = ROOT / "examples" / "reference_backend"
    install(python, wheel_of(ROOT, tmp_path / "ours"), wheel_of(example, tmp_path / "theirs"))

    located = run(python, "-c", "import pytest_c10d; print(pytest_c10d.__file__)", cwd=elsewhere)
    assert Path(located.strip()).is_relative_to(tmp_path)
    assert Path(located.strip()).with_name("py.typed").exists()
    for backend in ("gloo", "reference"):
        command = (python.with_name("c10d-test"), "check", backend, "-k", "test_barrier")
        assert " passed" in run(*command, cwd=elsewhere)
    assert sorted(path.name for path in elsewhere.iterdir()) == ["conftest.py", "pytest.ini"]


@pytest.mark.skipif(sys.platform == "win32", reason="the new environment is made of symlinks")
@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a clone")
@pytest.mark.exhaustive
def test_a_git_url_installs(tmp_path, elsewhere):
    python = new_environment(tmp_path / "environment")
    install(python, f"git+{ROOT.as_uri()}")
    command = (python.with_name("c10d-test"), "check", "gloo", "-k", "test_barrier")
    assert " passed" in run(*command, cwd=elsewhere)
