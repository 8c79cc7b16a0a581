"""Gates: marks that skip a test which this machine cannot run.

A gate only records its question. `controller.requirements` answers it when the test's turn comes.
"""

import pytest

from .._compat import pytest_api

DESCRIPTIONS = {
    "requires_gloo": "skip unless torch has gloo",
    "requires_nccl": "skip unless torch has NCCL and there is a GPU",
    "requires_nccl_version": "skip unless NCCL is at least the given version, such as (2, 18)",
    "requires_backend": "skip unless the given backend can run here",
    "skip_if_win32": "skip on Windows",
    "skip_if_rocm": "skip on a ROCm build of torch",
    "skip_if_lt_x_gpu": "skip with fewer than the given number of GPUs",
    "c10d_needs": "skip a ranked test whose backend lacks these capabilities",
}

requires_gloo = pytest.mark.requires_gloo
requires_nccl = pytest.mark.requires_nccl
requires_nccl_version = pytest.mark.requires_nccl_version
requires_backend = pytest.mark.requires_backend
skip_if_win32 = pytest.mark.skip_if_win32
skip_if_rocm = pytest.mark.skip_if_rocm
skip_if_lt_x_gpu = pytest.mark.skip_if_lt_x_gpu


def are_on(item: pytest.Item) -> bool:
    return any(mark.name in DESCRIPTIONS for mark in item.iter_markers())


class Blocked(pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """Fails a test for a call that has not returned. That has the kind of a hang."""

    __module__ = "builtins"


def unsupported(what: str, *, at_item: bool = False) -> BaseException:
    """The skip of a test whose backend lacks something, which reports tell from other skips."""
    skip = pytest_api.make_skip(f"unsupported: {what}", at_item=at_item)
    vars(skip)["c10d_unsupported"] = what
    return skip


def unsupported_in(call: pytest.CallInfo[None]) -> str | None:
    return getattr(call.excinfo and call.excinfo.value, "c10d_unsupported", None)
