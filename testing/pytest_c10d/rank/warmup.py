"""Imports and seeds that prepare a process to be a rank."""

import importlib
import random
import sys
import warnings
from collections.abc import Iterable

from .._compat import torch_api

# Only these are imported on a rank's behalf: a user's module may do anything as it loads.
_LEARNABLE = ("torch.", "sympy", "mpmath", "numpy.", "networkx", "einops")
# Importing torch's test helpers initialises CUDA and changes global settings.
_NEVER_LEARNED = ("torch.testing._internal",)


def import_torch() -> None:
    for name in ("torch", "torch.distributed", "numpy.random"):
        importlib.import_module(name)
    if sys.modules["torch.distributed"].is_available():
        importlib.import_module("pytest_c10d.tracing.sampler")
        torch_api.keep_gloo_on_loopback()


def install_trace() -> None:
    if sys.modules["torch.distributed"].is_available():
        importlib.import_module("pytest_c10d.tracing.hooks").install()


def import_quietly(modules: Iterable[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in modules:
            try:
                importlib.import_module(name)
            except Exception:
                # Some entries of sys.modules are made by their parent, and cannot be imported.
                continue


def worth_learning(modules: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        name
        for name in modules
        if name.startswith(_LEARNABLE) and not name.startswith(_NEVER_LEARNED)
    )


def seed(value: int) -> None:
    torch = sys.modules["torch"]
    random.seed(value)
    sys.modules["numpy.random"].seed(value % 2**32)
    if torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None):
        torch.manual_seed(value % 2**63)
    else:
        # torch.manual_seed formats a stack for each kind of device, which takes milliseconds.
        torch.default_generator.manual_seed(value % 2**63)
