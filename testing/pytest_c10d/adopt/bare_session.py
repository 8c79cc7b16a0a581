"""Ranks with no conftest, plugins or filters, as adopted tests have on their own harnesses."""

import os
import shlex
import sys

import pytest

from ..marks.options import SETTINGS
from ..protocol.orders import BareSession

_KEPT_OPTIONS = ("tbstyle", "showlocals", "fulltrace", "verbose", "importmode")
# Warnings, logs and stray exceptions are then printed, as Python does.
_LEFT_OUT = ("cacheprovider", "warnings", "logging", "unraisableexception", "threadexception")


def of(config: pytest.Config, *, rewrites_asserts: bool) -> BareSession:
    """Gives such a session, with the path as it is now."""
    args = ["-p", "pytest_c10d.plugin", "--noconftest", "-c", os.devnull]
    args += [f"-pno:{name}" for name in _LEFT_OUT]
    args += [f"--rootdir={config.rootpath}", f"--c10d-diagnose={config.stash[SETTINGS].diagnose}"]
    args += [f"--assert={config.getoption('assertmode') if rewrites_asserts else 'plain'}"]
    # So that the same asserts are rewritten.
    args += ["-o", f"python_files={shlex.join(config.getini('python_files'))}"]
    if config.pluginmanager.has_plugin("_cov"):
        sources = config.getoption("cov_source")
        args += ["-p", "pytest_cov.plugin", f"--cov-config={config.getoption('cov_config')}"]
        args += ["--cov-branch"] if config.getoption("cov_branch") else []
        args += [f"--cov={one}" for one in sources if one is not True] or ["--cov"]
    options = tuple((name, config.getoption(name)) for name in _KEPT_OPTIONS)
    return BareSession(tuple(args), tuple(map(os.path.abspath, sys.path)), options)
