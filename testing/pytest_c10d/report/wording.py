"""Sentences that the formats share, and the escaping of text that came from a backend or a test."""

import re

from .records import Change, Comparison, Outcome, Result, Run, count

LABELS: dict[Outcome, str] = {
    "passed": "passed",
    "failed": "failed",
    "known_failure": "known to fail",
    "unsupported": "unsupported",
    "skipped": "skipped",
}
# Matches control characters, lone surrogates, and characters that break lines or reverse text.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def visible(text: object) -> str:
    """Returns the text with escapes in place of characters that would act instead of show."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object, longest: int = 300) -> str:
    """Returns the text escaped and on one line, cut to at most `longest` characters."""
    line = " ".join(visible(text).split())
    return line if len(line) <= longest else f"{line[: longest - 4]} ..."


def headline(run: Run) -> str:
    """Returns the line with the run's verdict, its counts and its duration."""
    verdict = "NOTHING RAN" if run.verdict == "empty" else run.verdict.upper()
    counts = count(run.tests)
    labels = dict(LABELS)
    if fixed := sum(test.state == "fixed" for test in run.tests):
        labels["failed"] += f" ({fixed} fixed, but still declared to fail)"
    if run.baseline and run.baseline.excused:
        labels["failed"] += f" ({len(run.baseline.excused)} excused)"
    shown = (outcome for outcome in labels if counts[outcome] or outcome in ("passed", "failed"))
    told = ", ".join(f"{counts[outcome]} {labels[outcome]}" for outcome in shown)
    return f"{verdict}: {told} in {run.seconds:g} s{narrowing(run)}"


def narrowing(run: Run) -> str:
    """Returns a clause which says that a run was on pretend GPUs, or of only part of the suite.

    The clause is ready to append, and is empty if neither is so.
    """
    options = list(run.selection)
    if len(run.shards) == 1 and run.shards[0].count > 1:
        options.append(f"--shard {run.shards[0].number}/{run.shards[0].count}")
    where = " on pretend GPUs" if any(test.pretend_gpus for test in run.tests) else ""
    return where + (f" (only {one_line(' '.join(options))})" if options else "")


def problems(run: Run) -> list[str]:
    """Returns a sentence for each thing that is wrong with a run, apart from its tests."""
    told = []
    if not run.complete:
        told.append(f"This run is incomplete: {one_line(run.stopped_by)}")
    if run.failed_by:
        told.append(f"This run has failed: {one_line(run.failed_by)}")
    return told


def failure(run: Run, test: Result) -> str:
    """Returns a failed test's message, marked if the baseline excuses the failure."""
    return one_line(f"(excused) {test.message}" if run.is_excused(test) else test.message)


def changes(comparison: Comparison) -> dict[str, tuple[Change, ...]]:
    """Returns the lists of changed tests, by their headings."""
    return {
        "Newly failing": comparison.newly_failing,
        "Fixed": comparison.fixed,
        "Newly skipped": comparison.newly_skipped,
    }


def transition(change: Change) -> str:
    """Describes how a test's state has changed, as in "was passed, now wrong"."""
    was = f"was {change.was}" if change.was else "not in the baseline"
    return f"{was}, now {change.now}".replace("_", " ")


def against_baseline(comparison: Comparison) -> str:
    """Returns the line that says whether the run is worse than its baseline."""
    told = ", ".join(f"{len(some)} {title.lower()}" for title, some in changes(comparison).items())
    rest = f"; {comparison.not_run} of its tests were not run" if comparison.not_run else ""
    verdict = "WORSE" if comparison.regressed else "NO WORSE"
    return f"{verdict} than {one_line(comparison.file)}: {told}{rest}"
