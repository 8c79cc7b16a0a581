"""Gives a script its store, trace, recording and variation, once the script has imported torch."""

import faulthandler
import pickle
import sys
from pathlib import Path
from typing import Any

from ..._compat import patches
from ...protocol.orders import Job, Program
from ...tracing import watched
from ..group.stores import AgentStore


def attach(stem: str, stack_file: int | None) -> None:
    """Patches torch in this process, as the job in the rank's files (`stem`) says.

    If `stack_file` is None, this process is a child of the script, and needs only the store.
    """
    if not sys.modules["torch.distributed"].is_available():
        return
    try:
        job, root = pickle.loads(Path(f"{stem}.job").read_bytes())
    except FileNotFoundError:
        return
    agent = AgentStore(job, root)

    def find(port: int) -> Any:
        store = agent.find(port)
        Path(f"{stem}.notes").write_text("\n".join(agent.notes), "utf-8")
        return store

    patches.watch_rendezvous(find)
    patches.keep_gloo_on_loopback()
    patches.watch_default_groups(lambda size: Path(f"{stem}.world").write_text(str(size)))
    if stack_file is None:
        return
    _set_up_the_backend(job.body)
    faulthandler.dump_traceback_later(min(job.timeout, 1e6), file=stack_file)
    Path(f"{stem}.loaded").write_text("torch")
    if job.trace:
        _trace(job, f"{stem}.trace")


def _set_up_the_backend(program: Program) -> None:
    """Runs the backend's `setup` hook, with the `sys.path` that is needed to unpickle it."""
    if program.setup:
        own = sys.path.copy()
        sys.path += program.setup[0]
        pickle.loads(program.setup[1])()
        sys.path[: len(own) + len(program.setup[0])] = own


def _trace(job: Job, path: str) -> None:
    # A script of size 1 may start a world of any size, and be one of its ranks.
    attachment = watched.attach_now(path, job.rules, follows_worlds=job.size == 1)
    with attachment.sampler.joining(job.rank, job.size, job.rules):
        pass
    if job.body.recording:
        from ...training.recorder import Recorder

        attachment.at_exit.callback(Recorder(job.body.recording, job.rank, job.size).finish)
    if job.shake:
        from ...shake.shaker import Shaker

        shaker = Shaker(job.shake, job.rank, job.size, attachment.sampler.tracer)
        attachment.at_exit.callback(shaker.end_phase)
        shaker.begin_phase()
