"""Turns the name that a user typed into a `Backend`."""

import dataclasses
import functools
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib import metadata

from ..errors import Misuse
from .backend import Backend

ENTRY_POINT_GROUP = "pytest_c10d.backends"

_DESCRIBED = {"gloo": "pytest_c10d:GLOO", "nccl": "pytest_c10d:NCCL"}
_BARE = {"mpi": Backend("mpi"), "ucc": Backend("ucc"), "xccl": Backend("xccl", device="xpu")}
TORCH_BACKENDS = frozenset({*_DESCRIBED, *_BARE})
_DEVICE_TYPES = {
    "cpu",
    "cuda",
    "hpu",
    "maia",
    "mps",
    "mtia",
    "xla",
    "xpu",
    "gcu",
    "mlu",
    "musa",
    "npu",
    "privateuseone",
    "sdaa",
    "supa",
}


@functools.cache
def resolve(text: str, setup: str | None = None, device: str | None = None) -> Backend:
    """Returns the `Backend` for a name, a string like "cpu:gloo,cuda:nccl", or "module:ATTRIBUTE".

    `setup` lists hooks to run before the backend's own, and `device` replaces its type of device.

    A name that has no description gets a `Backend` with default values. `check_known` decides later
    whether torch knows the name, since a test module may still register it.
    """
    backend = _describe(text.strip())
    if device:
        backend = dataclasses.replace(backend, device=device)
    if setup is None:
        return backend
    return dataclasses.replace(backend, setup=functools.partial(_run_setup, setup, backend.setup))


def join_setups(text: str) -> str:
    """Returns a list of setup hooks with only commas between them, and without repeats.

    In `text`, commas or spaces may separate the hooks.
    """
    return ",".join(dict.fromkeys(re.sub(r"\s*:\s*", ":", text).replace(",", " ").split()))


def split(text: str) -> list[str]:
    """Returns the backends in a list that is separated by commas or spaces.

    A string like "cpu:gloo,cuda:nccl" counts as one backend.
    """
    names: list[str] = []
    for chain in re.sub(r"\s*([,:=])\s*", r"\1", text).split():
        parts = list(filter(None, chain.split(",")))
        for_devices = [part for part in parts if ":" in part and _is_device(part)]
        if not for_devices:
            names += (part if ":" in part else part.lower() for part in parts)
        elif all(":" in part for part in parts) and _is_device(parts[0]):
            names.append(",".join(parts).lower())
        else:
            raise Misuse(
                f"{chain!r} mixes whole backends with ones for a device, like {for_devices[0]!r}; "
                "put a space and no comma between backends"
            )
    if not names:
        raise Misuse("a backend's name cannot be empty")
    return list(dict.fromkeys(names))


def _is_device(part: str) -> bool:
    """Tells whether a text with a colon is "device:backend", and not "module:ATTRIBUTE"."""
    before, _, after = (side.strip() for side in part.partition(":"))
    if before.lower() in _DEVICE_TYPES:
        return True
    # An accelerator may have any name. So text in lower case is taken for a device, unless a module
    # has that name. The attribute that holds a description is usually in capitals.
    is_plain = before.isidentifier() and f"{before}:{after}".islower()
    return is_plain and before not in sys.modules and importlib.util.find_spec(before) is None


def source_of(text: str) -> str | None:
    """Returns the "module:ATTRIBUTE" that holds a backend's description, or None if none does."""
    name = text.strip().lower()
    if name in TORCH_BACKENDS:
        return _DESCRIBED.get(name)
    if name in offered():
        return f"{offered()[name].module}:{offered()[name].attr}"
    is_reference = ":" in name and not _is_device(text.strip())
    return text.strip() if is_reference else None


def check_known(backend: Backend) -> None:
    """Raises `Misuse` for a backend that is not registered and has no hook to register it."""
    if backend.setup or backend.init:
        return
    known = TORCH_BACKENDS | registered_with_torch()
    for name in backend.torch_backends:
        if name not in known:
            choices = ", ".join(sorted(known | set(offered())))
            may_be_a_module = backend.device not in _DEVICE_TYPES and ":" in backend.name
            message = (
                f"unknown backend {name!r}; choose from {choices}, "
                "or give it a setup hook that registers it"
            )
            if may_be_a_module:
                message += f". No module named {backend.device!r} was found either"
            raise Misuse(message)


def registered_with_torch() -> frozenset[str]:
    """Returns the names of the backends that torch knows in this process, if it is loaded."""
    # Nothing can have registered a backend without importing torch.
    table = getattr(sys.modules.get("torch.distributed"), "Backend", None)
    return frozenset(getattr(table, "backend_list", ())) - {"undefined"}


@functools.cache
def offered() -> dict[str, metadata.EntryPoint]:
    """Returns the entry points by which installed packages offer descriptions, by backend name."""
    return {entry.name.lower(): entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _describe(text: str) -> Backend:
    name = text.lower()
    if not name:
        raise Misuse("a backend's name cannot be empty")
    if name in _BARE:
        return _BARE[name]
    if source := source_of(text):
        return _load(source)
    if len(split(text)) > 1:
        raise Misuse(f"{text!r} names several backends, where one is wanted")
    if ":" not in name:
        return Backend(name)
    devices = [part.partition(":")[0].strip() for part in name.split(",")]
    return Backend(name, device=next((device for device in devices if device != "cpu"), "cpu"))


def _load(reference: str) -> Backend:
    found = _import(reference, repr(reference))
    if not isinstance(found, Backend):
        raise Misuse(f"{reference!r} holds a {type(found).__name__}, not a pytest_c10d.Backend")
    return found


def _run_setup(references: str, described: Callable[[], object] | None) -> None:
    """Imports or calls each setup hook in `references`, then calls the description's own."""
    __tracebackhide__ = True
    for reference in references.split(","):
        what = f"the setup hook {reference!r}"
        found = _import(reference if ":" in reference else f"{reference}:", what)
        if ":" in reference:
            if not callable(found):
                raise Misuse(f"{what} is a {type(found).__name__}, not a function")
            found()
    if described:
        described()


def _import(reference: str, what: str) -> object:
    __tracebackhide__ = True
    try:
        return pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:
        raise Misuse(f"cannot load {what}: {type(error).__name__}: {error}") from None
