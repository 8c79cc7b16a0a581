"""The process of one rank of a script: a new interpreter, started as torchrun would start it."""

import pickle
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..early import script
from ..protocol import watched
from ..protocol.orders import Job, Order, Signal
from ..protocol.reports import Message
from ..watching import reaching
from .process import Process
from .workspace import load_seed

SECONDS_FOR_TORCH = 30.0
"""The extra time that a script has until it imports torch. Its deadline runs from that import."""


class ScriptProcess(Process):
    """A script's process, which starts only when it is sent its job.

    The process has no channel. The controller learns everything from its files and its exit.
    """

    started = True

    def send(self, order: Order) -> None:
        if isinstance(order, Job):
            self._run(order)
        elif isinstance(order, Signal) and self._tree:
            self._tree.send_signal(order.number)

    def receive(self) -> Message | None:
        return self.exited()

    def waitables(self) -> Sequence[Any]:
        return ()

    def close(self) -> None:
        super().close()
        shutil.rmtree(self.files.path("watch"), ignore_errors=True)

    def _run(self, job: Job) -> None:
        seed = load_seed(job.seed, job.rank)
        env = self._workspace.environment(job.env, seed)
        env["PYTHONPATH"] = reaching.path_with_the_site(env)
        env[script.STEM] = str(self.files.stem)
        env[script.LAUNCHED] = f"{seed} {min(job.timeout + SECONDS_FOR_TORCH, 1e6)}"
        root = self._workspace.invocation.shared_root
        with self._workspace.naming_the_folder():
            Path(self.files.path("job")).write_bytes(pickle.dumps((job, root)))
            if job.size == 1 and job.trace:
                env[watched.VARIABLE] = self.files.path("watch")
                reaching.invite(Path(env[watched.VARIABLE]), job.rules)
        self._start([sys.executable, "-u", *job.body.argv], env, cwd=job.body.folder)
