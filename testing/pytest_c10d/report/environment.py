"""The facts about the machine and its software that a reader needs to compare two reports."""

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

import pytest

from ..backends import machine, registry
from ..marks.options import Settings


def versions() -> dict[str, object]:
    """Returns the versions of the software, the platform and the number of CPUs."""
    return {
        "torch": machine.torch_version(),
        "python": platform.python_version(),
        "pytest": pytest.__version__,
        "pytest_c10d": metadata.version("pytest-c10d"),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
    }


def of_the_backends(names: Sequence[str], settings: Settings) -> dict[str, object]:
    """Returns the backends' versions under the key "backend_version", if any are known.

    gloo has no version apart from torch's.
    """
    hooks = (settings.setup or "").split(",")
    sources = (registry.source_of(name) or "" for name in settings.backends)
    modules = (text.partition(":")[0].partition(".")[0] for text in (*hooks, *sources))
    found = dict.fromkeys(filter(None, map(_version_of, (*names, *modules))))
    return {"backend_version": ", ".join(found)} if found else {}


@functools.cache
def _version_of(name: str) -> str | None:
    """Returns a name with its version, or None if no version is known.

    `name` is that of a backend, or of a package that registers or describes a backend.
    """
    if name == "nccl" and machine.is_built_in(name):
        return f"nccl {'.'.join(map(str, machine.nccl_version()))}"
    if not name.isidentifier() or name in ("pytest_c10d", *registry.TORCH_BACKENDS):
        return None
    for distribution in (name, *metadata.packages_distributions().get(name, ())):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return f"{distribution} {metadata.version(distribution)}"
    version = getattr(sys.modules.get(name), "__version__", None)
    return f"{name} {version}" if version else None
