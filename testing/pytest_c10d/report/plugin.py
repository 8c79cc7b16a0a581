"""The plugin behind `--c10d-report`.

It imports neither torch nor rich, and imports jinja2 only to write an HTML report.
"""

import sys
from pathlib import Path

import pytest

from ..errors import Misuse
from ..launch.torchrun_env import is_follower
from . import files, recorder
from .records import Run


def configure(config: pytest.Config, texts: list[str]) -> None:
    """Starts recording the run, and has the reports named in `texts` written as it ends.

    A path from the command line is relative to the current folder, and a path from the ini file is
    relative to that file.
    """
    recorder.of(config)
    if not (hasattr(config, "workerinput") or is_follower()):
        is_typed = config.getoption("c10d_report") or config.inipath is None
        base = config.invocation_params.dir if is_typed else Path(config.inipath or "").parent
        config.pluginmanager.register(_Writer(files.paths_in(texts, base)), "c10d-report")


class _Writer:
    """The plugin that writes the report files as the session ends."""

    def __init__(self, paths: list[Path]) -> None:
        try:
            for path in paths:
                files.check_writable(path)
        except Misuse as error:
            raise pytest.UsageError(str(error)) from None
        self._paths = paths
        self._written: list[Path] = []

    # This hook runs first, so that a second Ctrl-C during the ranks' clean-up loses no report.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._write(recorder.of(session.config).run())
        if self._written != self._paths:
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        """Writes the reports again if a later hook has failed the run."""
        if not self._written:
            return
        run = recorder.of(config).run()
        if run.failed_by:
            self._paths = self._written
            self._written = []
            self._write(run)

    def _write(self, run: Run) -> None:
        for path in self._paths:
            try:
                files.write(path, run)
                self._written.append(path)
            except Misuse as error:
                print(f"\nERROR: {error}", file=sys.stderr)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for path in self._written:
            terminalreporter.write_line(f"c10d: wrote {path}")
