"""The exceptions that stand for a ranked test's failure in the controller."""


class RankFailure(Exception):
    """A ranked test did not pass."""


class RankCrash(RankFailure):
    """A rank crashed or exited. Name it in `xfail(raises=...)` to expect that."""


class RankHang(RankFailure):
    """The ranks deadlocked or missed the deadline. Name it in `xfail(raises=...)` to expect it."""


class Misuse(Exception):
    """A marker, option or description is wrong. Shown as one message, with no traceback."""


class StartError(Exception):
    """No rank process could be started."""


NO_DEBUGGER = (
    "--pdb, --trace and breakpoint() cannot stop in a rank, which has no terminal. Instead use "
    "--showlocals, or -s to see each rank's prints live, or raise --c10d-timeout and attach a "
    "remote debugger such as debugpy to one rank."
)
