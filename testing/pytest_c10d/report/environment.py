"""What a reader must know of the machine to compare two reports."""

import os
import platform
import sys
from importlib import metadata

import pytest

from ..marks.options import seed_of


def describe(config: pytest.Config) -> dict[str, object]:
    return {**versions(), "seed": seed_of(config)}


def versions() -> dict[str, object]:
    # xdist's controller has not imported torch, and need not spend seconds on it.
    torch = getattr(sys.modules.get("torch"), "__version__", None)
    return {
        "torch": str(torch) if torch else _installed("torch"),
        "python": platform.python_version(),
        "pytest": pytest.__version__,
        "pytest_c10d": _installed("pytest-c10d"),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
