"""The package's exceptions: failures of ranks, misuse, and checks that could not be made."""


class RankFailure(Exception):
    """The error of a launch in which the ranks did not all pass.

    `run_ranks` raises this exception, or its subclass `RankCrash` or `RankHang`.
    """


class RankCrash(RankFailure):
    """The error of a test in which a rank's process crashed or exited.

    An `xfail` mark expects a crash only if it says `raises=RankCrash`.
    """


class RankHang(RankFailure):
    """The error of a test whose ranks deadlocked or missed the deadline.

    An `xfail` mark expects a hang only if it says `raises=RankHang`.
    """


class Misuse(Exception):
    """A mistake in a marker, an option or a backend's description.

    The user sees only its message, with no traceback.
    """


class StartError(Exception):
    """A failure to start a rank's process, or the process that asks about the machine's devices."""


class NotChecked(AssertionError):
    """The error of a check that could not be made.

    The test does not pass, though the program may well be right.
    """

    def __init__(self, reason: str, details: str) -> None:
        self.reason = reason
        self.details = details

    def __str__(self) -> str:
        return f"{self.details}\n\nNOT CHECKED: {self.reason}."
