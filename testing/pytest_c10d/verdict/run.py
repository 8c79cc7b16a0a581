"""Verdicts on what has gone wrong outside any test, such as in a session's hook or a kept rank."""

from collections.abc import Sequence

from .decision import Verdict, refusal

_TESTS_FAILED = 1


def of_problems(problems: Sequence[str], earlier_failure: str = "") -> Verdict:
    """Fails the phase that is reported next, whatever else it says."""
    return refusal(problems[0].partition("\n")[0], [earlier_failure, *problems])


def exit_status(so_far: int, problems: Sequence[str]) -> int:
    """Fails a run that has problems, and no test left to report them."""
    return so_far or (_TESTS_FAILED if problems else 0)


def excused_status(so_far: int) -> int:
    """Takes back the status that failed tests have given a run, and no other status."""
    return 0 if so_far == _TESTS_FAILED else so_far
