"""The usual causes of some well-known error texts."""

import re
from collections.abc import Callable

from ..protocol.pretence import WANT_OF_A_GPU

_UNIQUE_ID = r"ncclUniqueId|broadcastUniqueNCCLID"
# Each key is a pattern for an error's text. Its value has the likely cause, and what to try.
_HINTS = {
    _UNIQUE_ID: (
        "the group's rank 0 never published NCCL's unique id: it died, is late, or the store is "
        "unreachable",
        "start from that rank's error or stack",
    ),
    r"unhandled system error": (
        "NCCL hit a system limit: a small /dev/shm, the wrong network interface, or an old glibc",
        "run with NCCL_DEBUG=INFO, set NCCL_SOCKET_IFNAME, or give the container more /dev/shm",
    ),
    r"failed to open CUDA IPC handle": (
        "the ranks cannot see each other's GPUs",
        "give every rank the same CUDA_VISIBLE_DEVICES, and use world.device",
    ),
    r"(?i)out of memory": (
        "if this came after many iterations, new_group may be in a loop; each group holds memory",
        "make groups once, or destroy each with destroy_process_group",
    ),
    r"Duplicate GPU detected": (
        "two ranks are using the same GPU",
        "put each rank's tensors on its own GPU, such as world.device; with too few real GPUs, use "
        "--c10d-share-gpu",
    ),
    r"connectFullMesh failed": (
        "gloo's ranks could not connect: the wrong network interface, or a store used before",
        "set GLOO_SOCKET_IFNAME, and give each group a fresh store or prefix",
    ),
    r"Connection (closed|reset) by peer": (
        "another rank ended, or destroyed the group, before this call was done",
        "read that rank's report first; if it passed, it made fewer calls than this one",
    ),
    r"(?i)Address already in use": (
        "a fixed or probed port is taken, perhaps by another test",
        "meet through world.store or a file, or bind port 0 and keep the socket",
    ),
    r"(environment variable |KeyError: ')((LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT))\b": (
        "this code expects the variables that a launcher sets, and ranks get none by default",
        "use ranks(torchrun_env=True), or --c10d-torchrun-env for the whole project",
    ),
    r"initialize the default process group twice": (
        "the default group was made for the test already",
        "use ranks(init=False) for code that makes its own",
    ),
    r"Cannot re-initialize CUDA in forked subprocess": (
        "CUDA was touched while the tests were imported, before the rank was forked",
        "move that call into a test or fixture, or use --c10d-start=spawn",
    ),
    r"ProcessGroupGloo::allgather: invalid tensor size": (
        "the tensors differ in shape. If that is meant, gloo is the limit: NCCL gathers them",
        "pad them to one shape, or ask for NCCL and run on pretend GPUs",
    ),
    r"SyncBatchNorm (layers only work with|expected input tensor to be on) GPU": (
        "the CPU is the limit, since torch has SyncBatchNorm only for GPUs",
        "keep a plain BatchNorm on a CPU, or put the model on a pretend GPU",
    ),
    r"unsupported gloo device": (
        "this build's gloo has no transport, as in torch 2.10's Windows wheel",
        "install torch 2.13 or newer",
    ),
    WANT_OF_A_GPU: (
        "the code needs CUDA or NCCL, which this machine lacks",
        "run it on pretend GPUs, with `c10d-test run --pretend-gpus` or `pytest "
        "--c10d-pretend-gpus`, or gate the test with requires_nccl",
    ),
    r"use_libuv was requested": (
        "this build of torch lacks what the test uses",
        "gate the test with skip_if_win32",
    ),
}


def for_text(text: str, first_rank_was: Callable[[], str]) -> list[str]:
    """Returns a note with the likely cause, and what to try, for each known error in `text`.

    `first_rank_was` returns a sentence on what the group's rank 0 was doing.
    """
    return [
        f"Likely cause: {cause}.{f' {first_rank_was()}' if pattern == _UNIQUE_ID else ''}\n"
        f"What to try: {remedy}."
        for pattern, (cause, remedy) in _HINTS.items()
        if re.search(pattern, text)
    ]
