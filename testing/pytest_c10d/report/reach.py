"""Says how far the checks have reached, so that a pass claims no more than was looked at."""

import pytest

from ..protocol.remarks import Gap, remarks_of
from ..protocol.text import by_reason

_NO_RANKS = "it started no ranks on this runner"


class Reach:
    """Goes by the reports, which under xdist is all that pytest's own process sees."""

    def __init__(self, *, wants_rules: bool) -> None:
        self._wants_rules = wants_rules
        self._gaps: dict[str, set[Gap]] = {}
        """By test: what was left out, and whether only by the rules."""
        self._why_no_rules: dict[str, set[str]] = {}
        """By test, for each of its launches. It is empty where the rules held."""
        self._ran: dict[str, str] = {}

    def add(self, report: pytest.TestReport) -> None:
        test = report.nodeid
        if report.when == "call" and (not report.skipped or hasattr(report, "wasxfail")):
            self._ran[test] = ""
        if test in self._ran:
            self._ran[test] = remarks_of(report).get("why_not_adopted", "")
        for why_no_rules, gaps in remarks_of(report).get("reach", ()):
            self._why_no_rules.setdefault(test, set()).add(why_no_rules)
            self._gaps.setdefault(test, set()).update((what, by) for what, by in gaps)

    def lines(self) -> list[str]:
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
        if test not in self._why_no_rules:
            return [self._ran[test] or _NO_RANKS]
        return sorted(filter(None, self._why_no_rules[test]))
