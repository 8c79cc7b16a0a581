"""The arguments, environment and folders with which this run's servers and ranks start."""

import contextlib
import itertools
import os
import secrets
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from .._compat import pytest_api
from ..errors import StartError
from ..marks.options import SETTINGS, chosen_options, seed_of
from ..protocol.orders import Environment, Invocation, Seat
from ..tracing.ring import FILE_BYTES
from . import torchrun_env

_DEFAULT_ENV = {
    # Each rank gets one thread: ranks share the cores, and a process with threads cannot be forked.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # This lets `torch.cuda.is_available()` answer without initialising CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_TEMP_VARIABLES = ("TMPDIR", "TEMP", "TMP")
_UNBUFFERED = ("PYTHONUNBUFFERED", "1")
SHORT_TEMP = Path("/tmp")
"""The POSIX folder for paths that must be short, or must be the same whatever TMPDIR is."""
# A Unix socket's path holds 103 bytes on macOS, and torch adds 34 to the temp folder.
_LONGEST_TEMP_PATH = 69
_LINK_PREFIX = "c10d-link-"
_SPARE_BYTES = 64 * 1024


def load_seed(*parts: int) -> int:
    """Returns a seed that is derived from the parts, for a process to load its modules with.

    The seed is never 0, because a hash seed of 0 turns Python's randomization off.
    """
    return zlib.crc32(" ".join(map(str, parts)).encode()) or 1


@dataclass
class Workspace:
    """The arguments, variables and temp folder that this run's servers and ranks start with."""

    invocation: Invocation
    cwd: Path
    env: Mapping[str, str]
    for_tests: Environment
    """Further variables for ranks that run tests. Scripts and adopted processes do not get them."""
    folder: Path
    start_timeout: float
    position: int = 0
    """Under torchrun, the rank of the launched process."""
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def new_path(self, prefix: str) -> Path:
        """Returns a path in the temp folder that no earlier call has returned."""
        return self.folder / f"{prefix}-{next(self._numbers)}"

    def load_seed(self, seat: int) -> int:
        """Returns the seed that the process in this seat loads its modules with."""
        return load_seed(self.invocation.seed, self.position, seat)

    def environment(self, changes: Environment, hash_seed: int) -> dict[str, str]:
        """Returns the variables of a new interpreter. The user's own hash seed is kept."""
        changed = {**self.env, **dict(changes)}
        env = {name: text for name, text in changed.items() if text is not None}
        return env | {"PYTHONHASHSEED": env.get("PYTHONHASHSEED") or str(hash_seed)}

    def invocation_for(self, seat: Seat, stem: Path) -> Invocation:
        """Returns the first message for the rank in this seat, whose files are named by `stem`."""
        run = self.invocation._replace(stem=stem, load_seed=self.load_seed(seat.number))
        if seat.session:
            return run._replace(plugins=(), xdist_input=None, seat=seat, **seat.session._asdict())
        return run._replace(seat=seat._replace(env=(*self.for_tests, *seat.env)))

    def make_folders(self) -> None:
        with self.naming_the_folder():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / "tmp").mkdir(mode=0o700, exist_ok=True)

    def check_exists(self) -> None:
        """Raises `StartError` if the temp folder has been removed."""
        if not os.path.isdir(self.folder):
            raise StartError(f"the temp folder {self.folder} was removed while the test ran")

    def check_has_room(self) -> None:
        """Raises `StartError` if one more trace would not fit in the temp folder.

        Ranks that run out of room fail without naming that cause.
        """
        with self.naming_the_folder(), tempfile.TemporaryFile(dir=self.folder) as file:
            file.truncate(FILE_BYTES)
            file.write(bytes(_SPARE_BYTES))

    @contextlib.contextmanager
    def naming_the_folder(self) -> Iterator[None]:
        """Turns an `OSError` in the block into a `StartError` that names the temp folder."""
        try:
            yield
        except OSError as error:
            raise StartError(
                f"cannot write to the temp folder {self.folder}: {error.strerror or error}. "
                "Make room there, or choose another with --basetemp."
            ) from None


class WorkspaceMaker:
    """Makes a run's `Workspace`. No folder is created before `make` or `new_folder` is called."""

    def __init__(self, config: pytest.Config, environment: dict[str, str], path: list[str]) -> None:
        self._config = config
        is_launched = torchrun_env.launch(environment) or "TORCHELASTIC_MAX_RESTARTS" in environment
        dropped = torchrun_env.VARIABLES if is_launched else ()
        self._env = {k: v for k, v in environment.items() if not k.startswith(dropped)}
        self._sys_path = tuple(path)

    def make(self, folder: Path | None = None, interface: str | None = None) -> Workspace:
        """Returns a new workspace, after creating its folders.

        By default the workspace is under pytest's temp folder, and its ranks talk over loopback.
        """
        config = self._config
        if folder is None:
            folder = pytest_api.base_temp(config) / f"c10d-{secrets.token_hex(4)}"
        workspace = Workspace(
            self._invocation(folder),
            config.invocation_params.dir,
            self._environment(interface),
            (*dict.fromkeys(_TEMP_VARIABLES, self._temp_folder(folder)).items(), _UNBUFFERED),
            folder,
            config.stash[SETTINGS].start_timeout,
        )
        workspace.make_folders()
        return workspace

    def new_folder(self) -> Path:
        """Creates and returns a folder that pytest will prune in a later run.

        The folder is not under --basetemp, because each launched process empties that one.
        """
        folder = pytest_api.default_base_temp(self._config) / f"c10d-{secrets.token_hex(4)}"
        folder.mkdir(mode=0o700)
        return folder

    def _invocation(self, folder: Path) -> Invocation:
        config = self._config
        return Invocation(
            args=tuple(map(str, config.invocation_params.args)),
            sys_path=self._sys_path,
            plugins=tuple(p for p in config.invocation_params.plugins or () if isinstance(p, str)),
            seed=seed_of(config),
            options=chosen_options(config),
            shared_root=folder,
            xdist_input=getattr(config, "workerinput", None)
            or pytest_api.input_for_a_worker(config),
        )

    def _environment(self, interface: str | None) -> dict[str, str]:
        env = dict(_DEFAULT_ENV)
        loopback = _LOOPBACK.get(sys.platform)
        if interface not in (None, loopback):
            # Gloo would resolve the host's name, which often gives loopback. NCCL needs no help.
            env["GLOO_SOCKET_IFNAME"] = str(interface)
        elif loopback:
            env |= dict.fromkeys(_INTERFACE_VARIABLES, loopback)
        return env | self._env | {"PYTHONIOENCODING": "utf-8:backslashreplace"}

    def _temp_folder(self, folder: Path) -> str:
        """Returns the path to give ranks as TMPDIR, which leads into the workspace's folder.

        A killed rank cannot remove its temporary files, so they go where the controller can. If the
        path is too long for a Unix socket, a short link to it is returned.
        """
        inside = folder / "tmp"
        if sys.platform == "win32" or len(os.fsencode(inside)) <= _LONGEST_TEMP_PATH:
            return str(inside)
        # Only a link lies outside, so that a killed run leaves nothing that pytest does not prune.
        link = SHORT_TEMP / f"{_LINK_PREFIX}{secrets.token_hex(4)}"
        for old in SHORT_TEMP.glob(f"{_LINK_PREFIX}*"):
            with contextlib.suppress(OSError):
                if old.lstat().st_uid == os.getuid() and not old.readlink().parent.exists():
                    old.unlink()
        try:
            link.symlink_to(inside)
        except OSError:
            return str(inside)
        self._config.add_cleanup(lambda: link.unlink(missing_ok=True))
        return str(link)
