"""Supervises ranks from another thread, while the test's own code goes on in the controller."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from ...protocol.reports import Exited
from ...verdict.decision import Verdict
from .ranked_test import RankedTest


class BackgroundTest(RankedTest):
    """A launch whose processes run beside the test's own code, and exit in their call phase."""

    _verdict: "Future[Verdict]"

    def start(self, on_exit: Callable[[int, Exited], None], on_end: Callable[[bool], None]) -> None:
        """Starts the call phase on another thread. Call it after `set_up`.

        Both callbacks are called from that thread. `on_exit` gets each rank's number and exit.
        `on_end` is called once no rank is left, and is told whether the test has to fail.
        """
        self.supervisor.on_exit = on_exit
        self._verdict = Future()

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
        """Returns the call's verdict and frees the launch. Call it once the ranks have ended."""
        try:
            return self._run("call", self._verdict.result)
        finally:
            self.supervisor.abandon(gently=False)
            self.tear_down()
