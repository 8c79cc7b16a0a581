"""Says what the checks covered and left out, so that a pass claims no more than was checked."""

import pytest

from ..protocol.remarks import Gap, remarks_of
from ..protocol.text import by_reason

_NO_RANKS = "it started no ranks on this runner"


class Reach:
    """A tally of what the diagnosis and NCCL's rules have left out in each test.

    It is made from reports alone, because under xdist pytest's own process sees nothing else.
    """

    def __init__(self, *, wants_rules: bool) -> None:
        self._wants_rules = wants_rules
        self._gaps: dict[str, set[Gap]] = {}
        """For each test, what the checks left out, and which of the checks did so."""
        self._why_no_rules: dict[str, set[str]] = {}
        """For each test, why NCCL's rules did not apply to its launches, or "" where they did."""
        self._ran: dict[str, str] = {}
        """For each test that ran, why it was not adopted, or "" if no reason was given."""

    def add(self, report: pytest.TestReport) -> None:
        """Notes what the report of one phase says about the checks."""
        test = report.nodeid
        if report.when == "call" and (not report.skipped or hasattr(report, "wasxfail")):
            self._ran[test] = ""
        if test in self._ran:
            self._ran[test] = remarks_of(report).get("why_not_adopted", "")
        for why_no_rules, gaps in remarks_of(report).get("reach", ()):
            self._why_no_rules.setdefault(test, set()).add(why_no_rules)
            self._gaps.setdefault(test, set()).update((what, by) for what, by in gaps)

    def lines(self) -> list[str]:
        """Returns the summary's lines on what was not compared, and what NCCL's rules checked."""
        gaps = [
            (test, *gap) for test in self._ran for gap in sorted(self._gaps.get(test, ()), key=str)
        ]
        uncompared = by_reason((test, what) for test, what, only_rules in gaps if not only_rules)
        lines = [f"not compared: {line}" for line in uncompared]
        checked = {test for test in self._ran if "" in self._why_no_rules.get(test, ())}
        if not (checked or (self._wants_rules and self._ran)):
            return lines
        # Where only markers ask for the rules, the other tests were never meant to be checked.
        due = [test for test in self._ran if self._wants_rules or test in checked]
        missed = [(test, why) for test in due for why in self._reasons(test)]
        missed += ((test, what) for test, what, by in gaps if test in checked and by is not None)
        partly = len(checked.intersection(test for test, _ in missed))
        lines.append(
            f"NCCL's rules checked {len(checked)} of {len(due)} tests"
            + (f", {partly} of them only in part" if partly else "")
        )
        return lines + [f"not checked by the rules: {line}" for line in by_reason(missed)]

    def _reasons(self, test: str) -> list[str]:
        """Returns the reasons why NCCL's rules did not apply to a test's launches."""
        if test not in self._why_no_rules:
            return [self._ran[test] or _NO_RANKS]
        return sorted(filter(None, self._why_no_rules[test]))
