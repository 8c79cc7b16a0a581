import threading
from collections.abc import Callable
from concurrent.futures import Future

from ..protocol.reports import Exited
from ..unpatched import unpatched
from ..verdict.decision import Verdict
from .ranked_test import RankedTest


class BackgroundTest(RankedTest):
    """Processes that run while the test goes on, and whose exits are the test's to judge."""

    _outcome: "Future[Verdict]"

    def start(self, on_exit: Callable[[int, Exited], None], on_end: Callable[[], None]) -> None:
        """After `setup`. Both are called from another thread, `on_end` once no rank is left."""
        assert self._execution is not None
        execution, self._outcome = self._execution, Future()

        def watch() -> None:
            try:
                self._outcome.set_result(execution.call_to_the_end(on_exit))
            except BaseException as error:
                self._outcome.set_exception(error)
            self.kill()
            on_end()

        threading.Thread(target=watch, name="c10d", daemon=True).start()

    def be_patient(self, is_patient: bool) -> None:
        """Name a deadlock only near the deadline, since the test may mean to end it."""
        if self._execution:
            self._execution.diagnosis.is_patient = is_patient

    def kill(self) -> None:
        if execution := self._execution:
            execution.kill()

    def has_failed(self) -> bool:
        """Waits until the ranks have ended."""
        return bool(self._outcome.exception() or self._outcome.result().causes)

    @unpatched()
    def finish(self) -> None:
        """Pass on the ranks' output, and raise as they ended."""
        __tracebackhide__ = True
        assert self._execution is not None
        try:
            self._run("call", self._outcome.result)
            assert self.verdict is not None
            self._execution.learn(self.verdict.result.reports)
        finally:
            self._execution.abandon(gently=False)
            self.teardown()
