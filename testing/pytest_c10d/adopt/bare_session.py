"""Sets up ranks with no conftest, plugins or warning filters, as in a test's own harness."""

import os
import shlex
import sys

import pytest

from ..marks.options import SETTINGS
from ..protocol.orders import BareSession

_KEPT_OPTIONS = ("tbstyle", "showlocals", "fulltrace", "verbose", "importmode")
# Without these plugins, warnings, logs and stray exceptions are printed as in plain Python.
_LEFT_OUT = ("cacheprovider", "warnings", "logging", "unraisableexception", "threadexception")


def of(config: pytest.Config, *, rewrites_asserts: bool) -> BareSession:
    """Returns the settings of a rank's bare pytest session, with `sys.path` as it is now."""
    args = ["-p", "pytest_c10d.plugin", "--noconftest", "-c", os.devnull]
    args += [f"-pno:{name}" for name in _LEFT_OUT]
    args += [f"--rootdir={config.rootpath}", f"--c10d-diagnose={config.stash[SETTINGS].diagnose}"]
    args += [f"--assert={config.getoption('assertmode') if rewrites_asserts else 'plain'}"]
    # The rank gets the same patterns, so that it rewrites the asserts of the same files.
    args += ["-o", f"python_files={shlex.join(config.getini('python_files'))}"]
    if config.pluginmanager.has_plugin("_cov"):
        sources = config.getoption("cov_source")
        args += ["-p", "pytest_cov.plugin", f"--cov-config={config.getoption('cov_config')}"]
        if config.getoption("cov_branch"):
            args.append("--cov-branch")
        args += [f"--cov={one}" for one in sources if one is not True] or ["--cov"]
    options = tuple((name, config.getoption(name)) for name in _KEPT_OPTIONS)
    return BareSession(tuple(args), tuple(map(os.path.abspath, sys.path)), options)
