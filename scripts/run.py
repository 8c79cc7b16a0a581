"""Set up a virtual environment in .venv, then run something in it. Needs only Python.

python scripts/run.py check [BACKEND] [args]   the conformance suite, on gloo by default
python scripts/run.py test [pytest args]       this project's tests, as CI runs them
python scripts/run.py exhaustive [pytest args] the slow tests that those leave out
python scripts/run.py lint                     ruff, mypy and the import contracts
python scripts/run.py docs                     the manual, as a site in build/site
python scripts/run.py benchmark [args]         the comparison with torch's harnesses
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
INSTALL = ["-c", "constraints.txt", "-e", ".[dev]", "-e", "examples/reference_backend"]
LARGE_DOWNLOAD = """\
On Linux, pip's usual torch is the CUDA build, a download of several GB. To avoid it, press Ctrl-C,
set PIP_EXTRA_INDEX_URL to the CPU index on pytorch.org's "Get Started" page, and run this again."""
MOST_WORKERS = 16
# In the exhaustive set, each worker keeps ranks and servers that take up to 9 GB.
MOST_EXHAUSTIVE_WORKERS = 2
LINT_IMPORTS = "from importlinter.cli import lint_imports_command as main; main()"


def in_parallel(args: list[str], most_workers: int) -> list[str]:
    """Returns xdist's options, or none if `args` has an option that needs a single process.

    There is one worker more than there are cores, since many tests wait. A later -n wins.
    """
    if {"-s", "--capture=no", "--pdb", "--trace", "no:xdist", "-pno:xdist"}.intersection(args):
        return []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min((cores or 1) + 1, most_workers)
    # Workers get whole files, since the tests of one file share a run of a scenario.
    return ["-n", str(workers), "--dist", "loadfile", "--no-loadscope-reorder"]


def commands_for(task: str, args: list[str]) -> list[list[str]] | None:
    """Returns the arguments of each Python command of a task, or None for an unknown task."""
    named_backend = bool(args) and not args[0].startswith("-")
    most_workers = MOST_EXHAUSTIVE_WORKERS if task == "exhaustive" else MOST_WORKERS
    pytest = ["-m", "pytest", *in_parallel(args, most_workers), "--c10d-require", "gloo"]
    return {
        "check": [["-m", "pytest_c10d", "check", *([] if named_backend else ["gloo"]), *args]],
        "test": [[*pytest, "-m", "not exhaustive", *args]],
        "exhaustive": [[*pytest, "-m", "exhaustive", *args]],
        "lint": [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-m", "mypy"],
            ["-c", LINT_IMPORTS],
        ],
        "docs": [["scripts/reference.py"], ["-m", "mkdocs", "build", *args]],
        "benchmark": [["benchmarks/run.py", *args]],
    }.get(task)


def python(*args: str) -> None:
    """Runs the virtual environment's Python, and exits with its status if it fails."""
    if status := subprocess.call([str(PYTHON), *args], cwd=ROOT):
        sys.exit(status)


def set_up() -> None:
    """Creates .venv and installs the project into it, unless the installation is up to date."""
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(inputs + bytes(ROOT)).hexdigest()
    stamp = VENV / "installed"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing into {VENV}", flush=True)
    if sys.platform == "linux" and not any(VENV.glob("lib/*/site-packages/torch")):
        print(LARGE_DOWNLOAD, flush=True)
    # If the environment is activated, its interpreter is running and cannot be replaced.
    if Path(sys.prefix).resolve() != VENV.resolve():
        venv.create(VENV, with_pip=True)
    python("-m", "pip", "install", "--quiet", *INSTALL)
    stamp.write_text(digest)


def main(argv: list[str]) -> None:
    commands = commands_for(argv[0], argv[1:]) if argv else None
    if commands is None:
        sys.exit(__doc__)
    set_up()
    for command in commands:
        python(*command)


if __name__ == "__main__":
    main(sys.argv[1:])
