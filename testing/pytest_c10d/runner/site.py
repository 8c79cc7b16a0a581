"""The arguments, environment and folders with which this run's workers start."""

import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from .. import _pytest_private, torchrun
from ..options import SETTINGS
from .launch.worker import Site
from .records import Invocation

_DEFAULT_ENV = {
    # One thread each: ranks share the cores, and a process with threads cannot be forked.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Lets `torch.cuda.is_available()` answer without initialising CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
# A Unix socket's path holds 104 bytes on macOS, and multiprocessing adds 32 to the temp folder.
_LONGEST_TEMP_PATH = 70


def seed_of(config: pytest.Config) -> int:
    chosen = config.stash[SETTINGS].seed
    if chosen is not None:
        return chosen
    shuffled = getattr(config.option, "randomly_seed", None)
    return shuffled if isinstance(shuffled, int) else 0


def chosen_options(config: pytest.Config) -> dict[str, object]:
    """Options whose values were drawn as the run started."""
    shuffled = getattr(config.option, "randomly_seed", None)
    return {"randomly_seed": shuffled} if isinstance(shuffled, int) else {}


class SiteMaker:
    """Notes the process's state before any test can change it; makes folders only when asked."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._env = dict(os.environ)
        if torchrun.launch() or "TORCHELASTIC_MAX_RESTARTS" in self._env:
            self._env = {k: v for k, v in self._env.items() if not k.startswith(torchrun.VARIABLES)}
        self._sys_path = tuple(os.path.abspath(entry) for entry in sys.path)

    def make(self, folder: Path | None = None, interface: str | None = None) -> Site:
        """By default under pytest's temp folder, and on loopback."""
        config = self._config
        if folder is None:
            folder = _pytest_private.base_temp(config) / f"c10d-{secrets.token_hex(4)}"
        site = Site(
            self._invocation(folder),
            config.invocation_params.dir,
            self._environment(folder, interface),
            folder,
            config.stash[SETTINGS].start_timeout,
        )
        site.make_folders()
        return site

    def _invocation(self, folder: Path) -> Invocation:
        config = self._config
        xdist = getattr(config, "workerinput", None)
        return Invocation(
            args=tuple(map(str, config.invocation_params.args)),
            sys_path=self._sys_path,
            plugins=tuple(p for p in config.invocation_params.plugins or () if isinstance(p, str)),
            seed=seed_of(config),
            options=chosen_options(config),
            shared_root=folder,
            xdist_input=xdist and {k: v for k, v in xdist.items() if isinstance(v, (str, int))},
        )

    def _environment(self, folder: Path, interface: str | None) -> dict[str, str]:
        env = dict(_DEFAULT_ENV)
        loopback = _LOOPBACK.get(sys.platform)
        if interface not in (None, loopback):
            # Gloo would go by the host's name, which often means loopback. NCCL chooses well.
            env["GLOO_SOCKET_IFNAME"] = str(interface)
        elif loopback:
            env |= dict.fromkeys(_INTERFACE_VARIABLES, loopback)
        env |= self._env
        if not env.get("PYTHONHASHSEED"):
            # So that every rank orders a set alike, and a failure can be repeated.
            env["PYTHONHASHSEED"] = "0"
        env |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
        return env | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), self._temp_folder(folder))

    def _temp_folder(self, folder: Path) -> str:
        """A killed rank cannot remove its temporary files, so they go where we can."""
        inside = folder / "tmp"
        if sys.platform == "win32" or len(os.fsencode(inside)) <= _LONGEST_TEMP_PATH:
            return str(inside)
        outside = tempfile.mkdtemp(prefix="c10d-")
        self._config.add_cleanup(lambda: shutil.rmtree(outside, ignore_errors=True))
        return outside
