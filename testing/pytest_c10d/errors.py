"""The exceptions that stand for a ranked test's failure in the controller."""


class RankFailure(Exception):
    """Ranks did not pass. `run_ranks` raises it, or one of its subclasses."""


class RankCrash(RankFailure):
    """A rank crashed or exited. Name it in `xfail(raises=...)` to expect that."""


class RankHang(RankFailure):
    """The ranks deadlocked or missed the deadline. Name it in `xfail(raises=...)` to expect it."""


class Misuse(Exception):
    """A marker, option or description is wrong. Shown as one message, with no traceback."""


class StartError(Exception):
    """No rank process could be started."""


class NotChecked(AssertionError):
    """A check could not be made. That is no pass, though the program may well be right."""

    def __init__(self, reason: str, details: str) -> None:
        self.reason = reason
        self.details = details

    def __str__(self) -> str:
        return f"{self.details}\n\nNOT CHECKED: {self.reason}."
