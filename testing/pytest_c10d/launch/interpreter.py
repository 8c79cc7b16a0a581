import contextlib
import multiprocessing
import os
import sys
from typing import Literal

from .._compat import python_api
from ..protocol.orders import Seat, Startup
from ..protocol.reports import Exited
from .base import Channel
from .files import RankFiles
from .workspace import Workspace

if sys.platform == "win32":
    from .windows import ProcessTree
else:
    from .posix import ProcessTree

Role = Literal["template", "rank"]
_BOOT = "from pytest_c10d.rank.startup.boot import main; main()"


class Interpreter:
    """A new interpreter that repeats the pytest run, and that cannot outlive the controller."""

    def __init__(self, workspace: Workspace, role: Role, startup: Startup, seat: Seat) -> None:
        seed, own = workspace.load_seed(seat.number + seat.shift), (*startup.env, *seat.env)
        env = {
            name: text for name, text in {**workspace.env, **dict(own)}.items() if text is not None
        }
        env["PYTHONHASHSEED"] = env.get("PYTHONHASHSEED") or str(seed)
        self.files = RankFiles(workspace.new_path(role))
        ours, theirs = multiprocessing.Pipe()
        self.channel = Channel(ours)  # type: ignore[arg-type, unused-ignore]
        with contextlib.ExitStack() as temporary:
            temporary.enter_context(theirs)
            with workspace.naming_the_folder():
                stdout, stderr = self.files.open("stdout"), self.files.open("stderr")
            temporary.callback(os.close, stdout)
            temporary.callback(os.close, stderr)
            handle = theirs.fileno()
            python = [sys.executable, "-u", *python_api.interpreter_flags()]
            self._tree = ProcessTree(
                [*python, "-c", _BOOT, role, str(handle)],
                handle,
                cwd=workspace.cwd,
                env=env,
                stdout=stdout,
                stderr=stderr,
            )
        run = workspace.invocation._replace(load_seed=seed)
        if session := startup.session:
            session = session._replace(environment=(*session.environment, *own))
            run = run._replace(plugins=(), xdist_input=None, **session._asdict())
        self.channel.send((run, self.files.stem))

    def exited(self) -> Exited | None:
        return self._tree.exited()

    def kill(self) -> None:
        self._tree.kill()

    def close(self) -> Exited:
        self.kill()
        self.channel.close()
        return self._tree.wait()

    def output(self) -> str:
        return (self.files.take("stdout") + self.files.take("stderr")).strip()
