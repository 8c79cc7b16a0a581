import threading
from collections.abc import Callable
from concurrent.futures import Future

from ...protocol.reports import Exited
from ...verdict.decision import Verdict
from .ranked_test import RankedTest


class BackgroundTest(RankedTest):
    """Processes that run while the test goes on, and that end in their call."""

    _verdict: "Future[Verdict]"

    def start(self, on_exit: Callable[[int, Exited], None], on_end: Callable[[bool], None]) -> None:
        """After `set_up`. Both are called from another thread.

        `on_end` is called once no rank is left, and is told whether the test has to fail.
        """
        self.supervisor.on_exit, self._verdict = on_exit, Future()

        def watch() -> None:
            try:
                self._verdict.set_result(self.supervisor.run("call"))
            except BaseException as error:
                self._verdict.set_exception(error)
            self.kill()
            on_end(bool(self._verdict.exception() or self._verdict.result().outcome != "passed"))

        threading.Thread(target=watch, name="c10d", daemon=True).start()

    def kill(self) -> None:
        for rank in self.supervisor.ranks:
            rank.kill()

    def finish(self) -> Verdict:
        """Once they have ended."""
        try:
            return self._run("call", self._verdict.result)
        finally:
            self.supervisor.abandon(gently=False)
            self.tear_down()
