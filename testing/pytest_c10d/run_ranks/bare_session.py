"""Ranks with no conftest, plugins or filters, for scripts and adopted tests."""

import os
import shlex
import sys
from collections.abc import Collection

import pytest

from ..controller.hooks import HOOKS
from ..marks.options import SETTINGS
from ..protocol.orders import BareSession

_KEPT_OPTIONS = ("tbstyle", "showlocals", "fulltrace", "verbose", "importmode", "assertmode")


def empty(config: pytest.Config) -> BareSession:
    """For ranks that have loaded nothing of the project, and have the run's first variables."""
    path = tuple(config.stash[HOOKS].at_the_start[1])
    return collecting((), config)._replace(sys_path=path, environment=())


def collecting(files: Collection[str], config: pytest.Config) -> BareSession:
    """For ranks that collect only these files, with the path and environment as they are now."""
    diagnose = config.stash[SETTINGS].diagnose
    root = str(config.rootpath)
    args = ["-p", "pytest_c10d.plugin", "-p", "no:cacheprovider", "--noconftest"]
    args += ["-c", os.devnull, f"--rootdir={root}", f"--c10d-diagnose={diagnose}"]
    options = tuple((name, config.getoption(name)) for name in _KEPT_OPTIONS)
    if config.pluginmanager.has_plugin("_cov"):
        sources = config.getoption("cov_source")
        args += ["-p", "pytest_cov.plugin", f"--cov-config={config.getoption('cov_config')}"]
        args += ["--cov-branch"] if config.getoption("cov_branch") else []
        args += [f"--cov={one}" for one in sources if one is not True] or ["--cov"]
    # So that the same asserts are rewritten.
    args += ["-o", f"python_files={shlex.join(config.getini('python_files'))}"]
    args += ["--", *files] if files else ["--ignore-glob=*", "--", root]
    path = tuple(map(os.path.abspath, sys.path))
    return BareSession(tuple(args), path, options, tuple(os.environ.items()))
