"""Traces a process that is not driven by the runner, such as a script."""

import atexit
import contextlib
import os
from collections.abc import Collection

from .. import gc_pause
from .._compat import pools_api
from ..protocol.rules import Rule
from .sampler import Sampler


class Attachment:
    """The tracing of one process, which lasts until that process ends."""

    def __init__(self, path: str, rules: Collection[Rule]) -> None:
        gc_pause.hide_pauses()
        self.sampler = Sampler(path)
        self.pid = os.getpid()
        self.at_exit = contextlib.ExitStack()
        self.sampler.apply_rules(rules)
        self.at_exit.enter_context(self.sampler.watching_accesses())
        self.at_exit.callback(self.sampler.end)
        atexit.register(self._end)
        pools_api.at_the_end_of_a_child(self._end)

    def _end(self) -> None:
        if os.getpid() == self.pid:
            self.at_exit.close()
