"""Verdicts on what has gone wrong outside any test, such as in a session's hook or a kept rank."""

from collections.abc import Sequence

from .decision import Verdict, refusal

_TESTS_FAILED = 1


def of_problems(problems: Sequence[str], earlier_failure: str = "") -> Verdict:
    """Returns a verdict that fails the next phase to be reported, whatever its own outcome is."""
    return refusal(problems[0].partition("\n")[0], [earlier_failure, *problems])


def exit_status(so_far: int, problems: Sequence[str]) -> int:
    """Returns the run's exit status, given the problems that no test is left to report.

    Any such problem fails a run that would otherwise pass.
    """
    return so_far or (_TESTS_FAILED if problems else 0)


def excused_status(so_far: int) -> int:
    """Returns 0 if the run's exit status only says that tests failed, or else that status."""
    return 0 if so_far == _TESTS_FAILED else so_far
