"""Gives torch a device type, "host", and a backend for it, as a vendor's package does."""

import dataclasses
import functools
import hashlib
import os
import subprocess
import types
from datetime import timedelta
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
from c10d_reference import REFERENCE, ReferenceGroup

from pytest_c10d import KnownFailure

SOURCE = Path(__file__).with_name("device.cpp")
DEVICES = 4
# From 2.16, torch splits only a group that has an inner backend, which one in Python has not.
NO_SPLIT = ["split"] if torch.__version__ >= "2.16" else []


class HostGroup(ReferenceGroup):
    """The reference backend, with what `device_id` and `split_group` ask of a backend."""

    device_type = "host"
    supports_splitting = True
    options = None

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(store, rank, size, timeout)
        self._store: Any = store
        # torch does not pass `device_id` on to a group that is written in Python.
        self.bound_device_id = torch.device("host", torch.accelerator.current_device_index())

    def _close(self, patience: float) -> None:
        super()._close(patience)
        self._store = None

    def get_group_store(self) -> Any:
        return self._store

    def split_group(  # type: ignore[override]
        self, ranks: list[int], timeout: timedelta, group_name: str, group_desc: str, **_: object
    ) -> "HostGroup | None":
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"{group_name} {ranks}", self._store)
        part = type(self)(store, ranks.index(self.rank()), len(ranks), timeout)
        part.setGroupName(group_name)
        part.setGroupDesc(group_desc or "")
        return part

    def eager_connect_single_device(self, device: torch.device) -> None:
        """There is nothing to connect."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank that is in no part has nothing to do."""

    def _set_sequence_number_for_group(self) -> None:
        """Each rank counts from 0."""


def build() -> Path:
    """Compiles the device's library, unless that has been done for this source and this torch."""
    root = Path(torch.__file__).parent
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = SOURCE.parent / "build" / f"device-{version}.so"
    library.parent.mkdir(exist_ok=True)
    with filelock.FileLock(f"{library}.lock"):
        if not library.exists():
            flags = ("-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib")
            command = [os.environ.get("CXX", "c++"), *flags, str(SOURCE), "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", f"{library}.part"], check=True)
            os.replace(f"{library}.part", library)
    return library


@functools.cache
def register() -> None:
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("host")
    module = types.ModuleType("torch.host")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: DEVICES,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        device=lambda device: torch.accelerator.device_index(torch.device(device).index),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream,
        # Its random numbers are the CPU's.
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module("host", module)
    HostGroup.register("hostlink")


HOST = dataclasses.replace(
    REFERENCE,
    name="hostlink",
    device="host",
    setup=register,
    unsupported=[*REFERENCE.unsupported, "sparse", *NO_SPLIT],
    known_failures=[
        KnownFailure(
            "test_ddp_sync_batch_norm_empty_batches",
            "the CPU has no kernel for batch_norm_stats to fall back on",
            kind="error",
        )
    ],
)

if __name__ == "__main__":
    print(build())
