"""A test that runs a backend in a new interpreter, and the program of that interpreter."""

import dataclasses
import subprocess
import sys

import pytest

from ... import World
from ..._compat.patches import keep_gloo_on_loopback
from .. import pickling
from .kit.marks import needing
from .kit.party import Party

_CANNOT_IMPORT = 77
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it.use_the_backend()"


class ProcessExitTests:
    """Tests of how a process that has used the backend ends."""

    @pytest.mark.ranks(init=False, timeout=300)
    @needing("all_reduce")
    def test_interpreter_exits_cleanly(self, world: World) -> None:
        """No destructor crashes and no thread holds up the exit after `destroy_process_group`.

        The test needs a new interpreter, since a forked rank ends without running destructors.
        """
        # This sends a copy of the world, since a copy has not opened the store yet.
        sent = pickling.dumps(dataclasses.replace(world))
        command = [sys.executable, "-Xfaulthandler", "-c", _PROGRAM, *sys.path]
        status = subprocess.run(command, input=sent).returncode
        if status == _CANNOT_IMPORT:
            pytest.skip(pickling.NOT_IMPORTABLE)
        how = f"signal {-status}" if status < 0 else f"status {status}"
        assert status == 0, f"a Python that had used {world.backend} ended with {how}"


def use_the_backend() -> None:
    """Makes, uses and destroys a group in the new interpreter, whose `World` comes on stdin."""
    keep_gloo_on_loopback()
    try:
        world, _ = pickling.loads(sys.stdin.buffer.read())
    except pickling.NotImportable:
        sys.exit(_CANNOT_IMPORT)
    world.init_group()
    party = Party(world)
    party.check(party.call("all_reduce"))
    party.share()
    world.destroy_group()
