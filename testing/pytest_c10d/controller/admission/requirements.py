"""Checks a test's gates, backend and devices against this machine, before any rank starts."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pytest

from ..._compat.pytest_api import make_skip
from ...backends import capabilities, machine, registry
from ...backends.backend import Backend
from ...backends.gloo import GLOO
from ...backends.nccl import NCCL
from ...errors import Misuse, StartError
from ...launch.torchrun_env import CLUSTER
from ...marks import gates, known_failures, marker
from ...marks.marker import Case
from ...marks.options import SETTINGS, Settings
from ...unpatched import unpatched

_RUN_PROBLEM = pytest.StashKey[str]()


class SkipReason(NamedTuple):
    """A reason to skip a test. It names the missing backend or devices, for `--c10d-require`."""

    reason: str
    backend: Backend | None = None
    devices_needed: int = 0
    unsupported: bool = False
    """Whether the backend does not support the test, on this or any other machine."""

    @property
    def can_be_pretended(self) -> bool:
        """Tells whether pretend GPUs would supply what is missing."""
        return self.backend.device == "cuda" if self.backend else bool(self.devices_needed)


def check_run(session: pytest.Session, tests: Sequence[pytest.Function]) -> None:
    """Ends the run before its first test if an option or a known failure cannot be met."""
    config = session.config
    is_worker = hasattr(session.config, "workerinput")
    try:
        if not (is_worker or session.testsfailed):
            _check_options(config)
        if is_worker or not session.testsfailed:
            known_failures.check_all_match((item, marker.backend_of(item)) for item in tests)
    except (Misuse, StartError) as error:
        if not is_worker:
            raise pytest.UsageError(str(error)) from None
        # A worker of xdist cannot end the run with a usage error, so its tests report the problem.
        config.stash[_RUN_PROBLEM] = str(error)


@unpatched()
def skip_if_lacking(item: pytest.Item, case: Case | None) -> None:
    """Skips the test if this machine or the backend lacks something that the test needs.

    It raises `Misuse` in place of the skip if an option demands what is lacking.
    """
    __tracebackhide__ = True
    if _RUN_PROBLEM in item.config.stash:
        raise Misuse(item.config.stash[_RUN_PROBLEM])
    settings = item.config.stash[SETTINGS]
    pretends = marker.pretends(case, settings)
    if pretends:
        for name in settings.required:
            if settings.describe(name).device != "cpu":
                raise Misuse(
                    f"--c10d-require {name} promises real GPUs, and this test pretends them"
                )
    for lack in _reasons_to_skip(item, case):
        if pretends and lack.can_be_pretended:
            continue
        if refusal := refusal_to_skip(lack, settings):
            raise Misuse(refusal)
        if lack.unsupported:
            raise gates.unsupported(lack.reason, at_item=True)
        raise make_skip(lack.reason, at_item=True)


def _reasons_to_skip(item: pytest.Item, case: Case | None) -> Iterator[SkipReason]:
    for mark in item.iter_markers():
        if mark.name in _GATES and (lack := _ask(mark)):
            yield lack
    if case is None:
        return
    registry.check_known(case.backend)
    if case.backend.world_sizes is not None and case.size not in case.backend.world_sizes:
        yield SkipReason(f"{case.backend} does not run at world size {case.size}", unsupported=True)
    for mark in item.iter_markers("c10d_needs"):
        try:
            lacking = capabilities.lacking(case.backend.unsupported, mark.args)
        except ValueError as error:
            raise Misuse(str(error)) from None
        if lacking:
            if lack := lack_for(case.backend):
                yield lack
            yield SkipReason(f"{case.backend} has no {lacking}", unsupported=True)
    cluster = item.config.stash.get(CLUSTER, None)
    slots = cluster.local_ranks(case.size) if cluster else case.backend.device_slots(case.size)
    shares = item.config.stash[SETTINGS].share_gpu and not cluster
    if lack := lack_for(case.backend, 1 if shares else max(slots) + 1):
        yield lack
    if cluster and case.size > len(cluster.positions):
        raise Misuse(
            f"needs {case.size} ranks, and torchrun launched {len(cluster.positions)}. "
            f"Launch more processes, or leave such tests out with -k 'not {case.label}'."
        )


def gated_gpus(item: pytest.Item) -> int:
    """Returns the largest number of GPUs that an admitted item's gates ask for."""
    marks = item.iter_markers("skip_if_lt_x_gpu")
    return max((n for mark in marks for n in (*mark.args, *mark.kwargs.values())), default=0)


def lack_for(backend: Backend, needed: int = 1) -> SkipReason | None:
    """Returns why the backend cannot run here on `needed` devices, or None if it can."""
    if not machine.has_distributed():
        return SkipReason("this build of torch has no torch.distributed", backend)
    for name in backend.torch_backends:
        if name in registry.TORCH_BACKENDS and not (backend.setup or machine.is_built_in(name)):
            return SkipReason(f"this build of torch has no {name}", backend)
    if backend.device == "cpu":
        return None
    found = machine.device_count(backend.device)
    # A backend's setup hook may register a new device type, whose devices only a rank can count.
    is_unknown = not found and backend.setup and backend.device not in ("cuda", "xpu")
    if found >= needed or is_unknown:
        return None
    return SkipReason(
        f"{backend} needs {needed} GPU(s) ({backend.device}), found {found}", backend, needed
    )


def refusal_to_skip(lack: SkipReason, settings: Settings) -> str | None:
    """Returns the message of the failure that replaces a skip, or None if the skip stands.

    A skip becomes a failure when an option demands the backend or the devices that are lacking.
    """
    is_beyond_a_promise = False
    for name, promised in settings.required.items():
        if _bears_on(lack, settings.describe(name)):
            if promised is None or lack.devices_needed <= promised:
                return f"--c10d-require {name}: {lack.reason}"
            is_beyond_a_promise = True
    if is_beyond_a_promise:
        return None
    for name in settings.typed_backends:
        if lack.backend and lack.backend.name == registry.resolve(name).name:
            return (
                f"--c10d-backend {name}: {lack.reason}. To skip the tests that need more "
                f"than N devices, add --c10d-require {name}=N."
            )
    return None


def _bears_on(lack: SkipReason, required: Backend) -> bool:
    """Tells whether the reason to skip concerns a backend that the user has required."""
    if lack.backend is None:
        return bool(lack.devices_needed) and required.device != "cpu"
    return bool(set(required.torch_backends) & set(lack.backend.torch_backends))


def _check_options(config: pytest.Config) -> None:
    settings = config.stash[SETTINGS]
    for name in settings.backends:
        backend = settings.describe(name)
        # xdist's controller collects nothing, so has not seen what test modules register.
        if not config.pluginmanager.has_plugin("dsession"):
            registry.check_known(backend)
    for name, promised in settings.required.items():
        backend = settings.describe(name)
        registry.check_known(backend)
        if lack := lack_for(backend, promised or 1):
            raise Misuse(f"--c10d-require {name}: {lack.reason}")
    if config.getoption("collectonly"):
        return
    for name in settings.typed_backends:
        lack = lack_for(settings.describe(name))
        if lack and not (settings.pretend_gpus and lack.can_be_pretended):
            raise Misuse(
                f"--c10d-backend {name}: {lack.reason}. To skip a backend wherever it cannot "
                "run, list it under c10d_backend in the ini file."
            )


def _ask(mark: pytest.Mark) -> SkipReason | None:
    """Evaluates a gate's mark, and returns its reason to skip, if it has one."""
    gate = _GATES[mark.name]
    try:
        inspect.signature(gate).bind(*mark.args, **mark.kwargs)
    except TypeError as error:
        takes = ", ".join(inspect.signature(gate).parameters)
        raise Misuse(f"{mark.name}({takes}): {error}") from None
    return gate(*mark.args, **mark.kwargs)


def _requires_backend(backend: object) -> SkipReason | None:
    if not isinstance(backend, (Backend, str)):
        raise Misuse(f"requires_backend takes a name or a Backend; got {backend!r}")
    described = registry.resolve(backend) if isinstance(backend, str) else backend
    if lack := lack_for(described):
        return lack
    try:
        registry.check_known(described)
    except Misuse:
        return SkipReason(f"no backend named {described} is registered", described)
    return None


def _requires_nccl_version(version: object, reason: str = "") -> SkipReason | None:
    if not isinstance(version, tuple) or not all(isinstance(part, int) for part in version):
        raise Misuse(f"requires_nccl_version takes a tuple such as (2, 18); got {version!r}")
    if lack := lack_for(NCCL):
        return lack
    wanted = ".".join(map(str, version))
    found = ".".join(map(str, machine.nccl_version()))
    return _skip_if(machine.nccl_version() < version, f"needs NCCL {wanted}, found {found}", reason)


def _skip_if(holds: bool, fact: str, reason: str) -> SkipReason | None:
    return SkipReason(f"{fact}: {reason}" if reason else fact) if holds else None


def _skip_if_lt_x_gpu(x: object) -> SkipReason | None:
    if not isinstance(x, int) or isinstance(x, bool) or x < 0:
        raise Misuse(f"skip_if_lt_x_gpu takes a number of GPUs; got {x!r}")
    found = machine.device_count()
    return SkipReason(f"needs {x} GPU(s), found {found}", devices_needed=x) if found < x else None


_GATES: dict[str, Callable[..., SkipReason | None]] = {
    "requires_gloo": lambda: lack_for(GLOO),
    "requires_nccl": lambda: lack_for(NCCL),
    "requires_nccl_version": _requires_nccl_version,
    "requires_backend": _requires_backend,
    "skip_if_win32": lambda reason="": _skip_if(sys.platform == "win32", "not on Windows", reason),
    "skip_if_rocm": lambda reason="": _skip_if(machine.is_rocm(), "not on ROCm", reason),
    "skip_if_lt_x_gpu": _skip_if_lt_x_gpu,
}
