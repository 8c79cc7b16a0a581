"""What a reader must know of the machine to compare two reports."""

import os
import platform
from importlib import metadata

import pytest

from ..backends import machine


def versions() -> dict[str, object]:
    return {
        "torch": machine.torch_version(),
        "python": platform.python_version(),
        "pytest": pytest.__version__,
        "pytest_c10d": metadata.version("pytest-c10d"),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
    }
