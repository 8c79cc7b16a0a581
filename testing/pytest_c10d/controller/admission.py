"""Whether a test can run on this machine, decided before any rank starts."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest

from ..backends import capabilities, machine, registry
from ..backends.backend import Backend
from ..backends.gloo import GLOO
from ..backends.nccl import NCCL
from ..errors import Misuse
from ..launch.torchrun_env import CLUSTER
from ..marks.marker import Case
from ..marks.options import SETTINGS, Settings


@dataclass(frozen=True)
class Obstacle:
    """A reason to skip. It names the backend or devices lacking, for `--c10d-require`."""

    reason: str
    backend: Backend | None = None
    devices_needed: int = 0
    unsupported: bool = False


def obstacles(item: pytest.Item, case: Case | None) -> Iterator[Obstacle]:
    for mark in item.iter_markers():
        if mark.name in _GATES and (obstacle := _ask(mark)):
            yield obstacle
    if case is None:
        return
    registry.check_known(case.backend)
    if case.backend.world_sizes is not None and case.size not in case.backend.world_sizes:
        yield Obstacle(f"{case.backend} does not run at world size {case.size}", unsupported=True)
    for mark in item.iter_markers("c10d_needs"):
        try:
            lacking = capabilities.lacking(case.backend.unsupported, mark.args)
        except ValueError as error:
            raise Misuse(str(error)) from None
        if lacking:
            yield backend_obstacle(case.backend) or Obstacle(
                f"{case.backend} has no {lacking}", unsupported=True
            )
    cluster = item.config.stash.get(CLUSTER, None)
    slots = (cluster.local_ranks if cluster else case.backend.device_slots)(case.size)
    shares = item.config.stash[SETTINGS].share_gpu and not cluster
    if obstacle := backend_obstacle(case.backend, 1 if shares else max(slots) + 1):
        yield obstacle
    if cluster and case.size > len(cluster.positions):
        raise Misuse(
            f"needs {case.size} ranks, and torchrun launched {len(cluster.positions)}. "
            f"Launch more processes, or leave such tests out with -k 'not {case.label}'."
        )


def gated_gpus(item: pytest.Item) -> int:
    """The most GPUs that an admitted item's gates ask for."""
    marks = item.iter_markers("skip_if_lt_x_gpu")
    return max((n for mark in marks for n in (*mark.args, *mark.kwargs.values())), default=0)


def backend_obstacle(backend: Backend, needed: int = 1) -> Obstacle | None:
    if not machine.has_distributed():
        return Obstacle("this build of torch has no torch.distributed", backend)
    for name in backend.torch_backends:
        if name in registry.TORCH_BACKENDS and not (backend.setup or machine.is_built_in(name)):
            return Obstacle(f"this build of torch has no {name}", backend)
    if backend.device == "cpu":
        return None
    found = machine.device_count(backend.device)
    # A setup hook may be what brings a device type of its own; then only the rank can count.
    is_unknown = not found and backend.setup and backend.device not in ("cuda", "xpu")
    if found >= needed or is_unknown:
        return None
    return Obstacle(
        f"{backend} needs {needed} GPU(s) ({backend.device}), found {found}", backend, needed
    )


def refusal_to_skip(obstacle: Obstacle, settings: Settings) -> str | None:
    """The message of the failure that this skip becomes, if an option demands what it lacks."""
    is_beyond_a_promise = False
    for name, promised in settings.required.items():
        if _bears_on(obstacle, registry.resolve(name, settings.setup)):
            if promised is None or obstacle.devices_needed <= promised:
                return f"--c10d-require {name}: {obstacle.reason}"
            is_beyond_a_promise = True
    for name in () if is_beyond_a_promise else settings.typed_backends:
        if obstacle.backend and obstacle.backend.name == registry.resolve(name).name:
            return (
                f"--c10d-backend {name}: {obstacle.reason}. To skip the tests that need more "
                f"than N devices, add --c10d-require {name}=N."
            )
    return None


def _bears_on(obstacle: Obstacle, required: Backend) -> bool:
    if obstacle.backend is None:
        return bool(obstacle.devices_needed) and required.device != "cpu"
    return bool(set(required.torch_backends) & set(obstacle.backend.torch_backends))


def check_requirements(settings: Settings) -> None:
    for name, promised in settings.required.items():
        backend = registry.resolve(name, settings.setup)
        registry.check_known(backend)
        if obstacle := backend_obstacle(backend, promised or 1):
            raise Misuse(f"--c10d-require {name}: {obstacle.reason}")


def check_typed_backends(settings: Settings) -> None:
    for name in settings.typed_backends:
        if obstacle := backend_obstacle(registry.resolve(name, settings.setup)):
            raise Misuse(
                f"--c10d-backend {name}: {obstacle.reason}. To skip a backend wherever it cannot "
                "run, list it under c10d_backend in the ini file."
            )


def _ask(mark: pytest.Mark) -> Obstacle | None:
    gate = _GATES[mark.name]
    try:
        inspect.signature(gate).bind(*mark.args, **mark.kwargs)
    except TypeError as error:
        takes = ", ".join(inspect.signature(gate).parameters)
        raise Misuse(f"{mark.name}({takes}): {error}") from None
    return gate(*mark.args, **mark.kwargs)


def _requires_backend(backend: object) -> Obstacle | None:
    if not isinstance(backend, (Backend, str)):
        raise Misuse(f"requires_backend takes a name or a Backend; got {backend!r}")
    described = registry.resolve(backend) if isinstance(backend, str) else backend
    if obstacle := backend_obstacle(described):
        return obstacle
    try:
        registry.check_known(described)
    except Misuse:
        return Obstacle(f"no backend named {described} is registered", described)
    return None


def _requires_nccl_version(version: object, reason: str = "") -> Obstacle | None:
    if not isinstance(version, tuple) or not all(isinstance(part, int) for part in version):
        raise Misuse(f"requires_nccl_version takes a tuple such as (2, 18); got {version!r}")
    if obstacle := backend_obstacle(NCCL):
        return obstacle
    if machine.nccl_version() >= version:
        return None
    wanted, found = (".".join(map(str, parts)) for parts in (version, machine.nccl_version()))
    return Obstacle(_because(f"needs NCCL {wanted}, found {found}", reason))


def _skip_if_win32(reason: str = "") -> Obstacle | None:
    return Obstacle(_because("not on Windows", reason)) if sys.platform == "win32" else None


def _skip_if_rocm(reason: str = "") -> Obstacle | None:
    return Obstacle(_because("not on ROCm", reason)) if machine.is_rocm() else None


def _skip_if_lt_x_gpu(x: object) -> Obstacle | None:
    if not isinstance(x, int) or isinstance(x, bool) or x < 0:
        raise Misuse(f"skip_if_lt_x_gpu takes a number of GPUs; got {x!r}")
    found = machine.device_count()
    return Obstacle(f"needs {x} GPU(s), found {found}", devices_needed=x) if found < x else None


def _because(fact: str, reason: str) -> str:
    return f"{fact}: {reason}" if reason else fact


_GATES: dict[str, Callable[..., Obstacle | None]] = {
    "requires_gloo": lambda: backend_obstacle(GLOO),
    "requires_nccl": lambda: backend_obstacle(NCCL),
    "requires_nccl_version": _requires_nccl_version,
    "requires_backend": _requires_backend,
    "skip_if_win32": _skip_if_win32,
    "skip_if_rocm": _skip_if_rocm,
    "skip_if_lt_x_gpu": _skip_if_lt_x_gpu,
}
