"""`c10d-test check`: the conformance suite on one backend."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from ..runner.advice import RERUN_PREFIX

_HERE = Path(__file__).parent


class _Check:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self.passed = 0

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[RERUN_PREFIX] = self._command

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.when == "call" and report.passed


def run(backend: str, setup: str | None, only: str | None, pytest_args: Sequence[str]) -> int:
    # As with `python -m`, so that a description or setup hook may lie in the current folder.
    sys.path.insert(0, os.getcwd())
    plugin = _Check(["c10d-test", "check", backend, *(["--setup", setup] if setup else [])])
    suite = str(_HERE / "conformance.py")
    status = pytest.main(
        [
            f"{suite}::{only}" if only else suite,
            *("-c", str(_HERE / "check.ini"), f"--rootdir={_HERE}", "--noconftest"),
            *("-p", "no:cacheprovider", "-p", "no:randomly", "--import-mode=importlib"),
            f"--c10d-backend={backend}",
            *([f"--c10d-setup={setup}"] if setup else []),
            *pytest_args,
        ],
        plugins=[plugin],
    )
    if status == pytest.ExitCode.OK and not plugin.passed:
        print(f"No test ran on {backend}, so nothing was checked.", file=sys.stderr)
        return pytest.ExitCode.NO_TESTS_COLLECTED
    return status
