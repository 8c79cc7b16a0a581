"""`c10d-test doctor`, which says what can run on this machine, and why the rest cannot."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator

import pytest
from rich.console import Console
from rich.text import Text

from ..backends import machine, registry
from ..controller.admission import requirements
from ..errors import Misuse, StartError
from ..report import environment, terminal, wording
from ..report.records import Result
from .plugin import Target
from .session import Session

_PREFIXES = ("NCCL_", "TORCH_NCCL_", "RCCL_", "GLOO_", "TORCH_GLOO_", "UCX_", "UCC_", "CCL_")
_ALWAYS_SHOWN = ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_SHOWN_IF_SET = (
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "TORCH_DISTRIBUTED_DEBUG",
    "OMP_NUM_THREADS",
    "USE_LIBUV",
    "PYTEST_ADDOPTS",
)
_SHARED_MEMORY = "/dev/shm"
_MIB = 2**20
_LITTLE_SHARED_MEMORY = 256 * _MIB
_SECONDS = 20


def run(console: Console, target: Target) -> int:
    """Describes this machine, tries each usable backend, and returns the exit status."""
    backend = target.backend
    setup = target.setup
    if setup and not backend:
        raise Misuse("--setup needs the name of the backend that it registers")
    _section(console, "Software", _software())
    _section(console, "Machine", _machine())
    _section(console, "Variables", _variables())
    names = [backend] if backend else sorted({*registry.TORCH_BACKENDS, *registry.offered()})
    obstacles = {name: _obstacle(name, setup) for name in names}
    usable = [name for name, lack in obstacles.items() if lack is None]
    session = Session(Console(quiet=True), ["c10d-test", "doctor"])
    args = [f"--c10d-timeout={_SECONDS}", *target.pytest_args]
    status: int = pytest.ExitCode.OK
    if usable:
        all_usable = target._replace(backend=" ".join(usable), pytest_args=args)
        status = session.main(["smoke.py"], all_usable)
    tests = session.run.tests if session.run else ()
    rows = [(test.backend or test.id, _verdict(test)) for test in tests]
    rows += [(name, f"cannot run: {why}") for name, why in obstacles.items() if why]
    _section(console, "Backends", rows)
    if session.start:
        _section(console, "Ranks", [("start method", session.start)])
    if session.run:
        for note in session.run.notes:
            terminal.say(console, f"  {note}", "yellow")
    works = any(test.outcome == "passed" for test in tests)
    return status or (pytest.ExitCode.OK if works else pytest.ExitCode.TESTS_FAILED)


def _section(console: Console, title: str, rows: Iterable[tuple[str, object]]) -> None:
    """Prints a title, and below it a line for each name and value."""
    terminal.say(console, title, "bold")
    for name, value in rows:
        text = wording.one_line(value, 1000)
        style = value.style if isinstance(value, Text) else ""
        line = Text.assemble(f"  {wording.one_line(name):22} ", (text, style))
        console.print(line, soft_wrap=True)


def _software() -> Iterator[tuple[str, object]]:
    try:
        import torch
    except Exception as error:
        raise StartError(f"torch cannot be imported: {type(error).__name__}: {error}") from None
    versions = environment.versions()
    yield "pytest-c10d", f"{versions['pytest_c10d']}, on pytest {versions['pytest']}"
    yield "Python", f"{versions['python']} ({sys.executable})"
    yield "torch", f"{torch.__version__} ({os.path.dirname(torch.__file__)})"
    yield "torch.distributed", "built in" if machine.has_distributed() else "not in this build"
    yield "CUDA", torch.version.cuda or "not in this build"
    yield "ROCm", torch.version.hip or "not in this build"
    has_nccl = machine.is_built_in("nccl")
    yield "NCCL", ".".join(map(str, machine.nccl_version())) if has_nccl else "not in this build"


def _machine() -> Iterator[tuple[str, object]]:
    versions = environment.versions()
    yield "platform", versions["platform"]
    yield "CPUs", versions["cpus"]
    yield "GPUs", _gpus()
    if not os.path.isdir(_SHARED_MEMORY):
        yield _SHARED_MEMORY, "none on this system"
        return
    usage = shutil.disk_usage(_SHARED_MEMORY)
    text = f"{usage.free // _MIB} MiB free of {usage.total // _MIB} MiB"
    if usage.free < _LITTLE_SHARED_MEMORY:
        text += "; NCCL may need more (in Docker: --shm-size=1g)"
    yield _SHARED_MEMORY, text


def _gpus() -> str | Text:
    """Describes this machine's GPUs, or says why there are none."""
    import torch

    try:
        count = machine.device_count()
    except StartError as error:
        return Text(f"FAILED: {error}", "red")
    if count:
        # Ranks come from a fresh process, so it does no harm to wake the driver in this one.
        name_of = getattr(torch.get_device_module(), "get_device_name", str)
        return f"{count}: {', '.join(map(name_of, range(count)))}"
    if not (torch.version.cuda or torch.version.hip):
        return "0: this build of torch has neither CUDA nor ROCm"
    hiding = [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]
    return f"0: no driver or no device{''.join(f', or hidden by {name}' for name in hiding)}"


def _variables() -> Iterator[tuple[str, object]]:
    present = (name for name in os.environ if name.startswith(_PREFIXES) or name in _SHOWN_IF_SET)
    for name in dict.fromkeys([*_ALWAYS_SHOWN, *sorted(present)]):
        yield name, repr(os.environ[name]) if name in os.environ else "not set"


def _obstacle(name: str, setup: str | None) -> str | None:
    """Returns the reason why a backend cannot run on two ranks here, or None if it can."""
    try:
        backend = registry.resolve(name, setup)
        registry.check_known(backend)
        lack = requirements.lack_for(backend, 2)
    except (Misuse, StartError) as error:
        return str(error)
    if lack is None and "mpi" in backend.torch_backends:
        return "MPI takes its ranks from mpirun"
    return lack.reason if lack else None


def _verdict(test: Result) -> str | Text:
    """Describes the result of one backend's smoke test."""
    if test.outcome == "passed":
        return Text("ok: all_reduce on 2 ranks gave the right sum", "green")
    if test.outcome == "failed":
        return Text(f"FAILED ({test.kind}): {test.message}", "red")
    return f"cannot run: {test.reason}"
