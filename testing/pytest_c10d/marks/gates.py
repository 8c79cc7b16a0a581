"""Gates, which are marks that skip a test that this machine cannot run.

A gate only records its condition. `controller.admission.requirements` checks the condition when the
test's turn comes.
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
"""A mark that skips a test or a class unless torch has gloo.

Like every gate, it skips before any rank starts. If `--c10d-require` promises what is missing, the
test is an error instead.
"""
requires_nccl = pytest.mark.requires_nccl
"""A mark that skips a test or a class unless torch has NCCL and there is a GPU."""
requires_nccl_version = pytest.mark.requires_nccl_version
"""A mark that skips a test or a class unless NCCL can run here and is at least a given version.

Write it as `@requires_nccl_version((2, 18))`. An optional second argument gives the reason.
"""
requires_backend = pytest.mark.requires_backend
"""A mark that skips a test or a class unless a given backend can run here.

It takes a name or a `Backend`, as in `@requires_backend("ucc")`.
"""
skip_if_win32 = pytest.mark.skip_if_win32
"""A mark that skips a test or a class on Windows. It takes an optional reason."""
skip_if_rocm = pytest.mark.skip_if_rocm
"""A mark that skips a test or a class on a ROCm build of torch. It takes an optional reason."""
skip_if_lt_x_gpu = pytest.mark.skip_if_lt_x_gpu
"""A mark that skips a test or a class if there are fewer GPUs than a given number.

Write it as `@skip_if_lt_x_gpu(2)`.
"""


def are_on(item: pytest.Item) -> bool:
    """Tells whether a test has any gate."""
    return any(mark.name in DESCRIPTIONS for mark in item.iter_markers())


class Blocked(pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """The failure of a test in which a call has not returned. It counts as a hang."""

    __module__ = "builtins"


def unsupported(what: str, *, at_item: bool = False) -> BaseException:
    """Returns the exception that skips a test because its backend or store lacks a capability.

    Reports tell this skip from other skips. With `at_item`, pytest's summary shows the test's own
    location.
    """
    skip = pytest_api.make_skip(f"unsupported: {what}", at_item=at_item)
    vars(skip)["c10d_unsupported"] = what
    return skip


def unsupported_in(call: pytest.CallInfo[None]) -> str | None:
    """Returns what was lacking if an `unsupported` skip ended this phase, and otherwise None."""
    return getattr(call.excinfo and call.excinfo.value, "c10d_unsupported", None)
