import re
from collections.abc import Collection, Iterator
from typing import get_args

from ...protocol.reports import Finding, PhaseResult
from ...protocol.rules import Breach, Event, Issued, Model, Rule, Witness
from ...protocol.trace import GroupKey
from .. import tables, unmatched
from ..ledger import Ledger
from . import order

_TOO_FEW_HANDLES = re.compile(r"IndexError: (list index|pop from)|ValueError: not enough values")
_MOST_MORE = 5
_MODELS = (
    "Communicators are eager from torch 2.15, and wherever init_process_group gets a device_id. "
    "Otherwise they are lazy."
)


class Review:
    """Gathers what one test's ranks tell of their calls, and holds it to the rules."""

    def __init__(self, rules: Collection[Rule]) -> None:
        self._rules = rules
        self._traces: dict[int, list[Event]] = {}
        self._has_news = False

    def finding(self, result: PhaseResult, ledger: Ledger) -> Finding | None:
        """Call it once for each phase."""
        breaches: list[Breach] = []
        for known in sorted(result.ranks, key=lambda known: known.rank):
            if conduct := known.report and known.report.conduct:
                self._traces.setdefault(known.rank, []).extend(conduct.events)
                self._has_news |= bool(conduct.events)
                breaches += conduct.breaches
        breaches += self._missing_handles(result)
        # A replay of calls that are still unmatched would blame the order for it.
        has_all = sum(bool(report.conduct) for report in result.reports) == result.size
        is_whole = result.is_clean and has_all and not unmatched.find(ledger)
        if self._has_news and is_whole:
            self._has_news = False
            breaches += order.breaches(self._traces, _followed(ledger), self._rules)
        is_skipped = {report.outcome for report in result.reports} == {"skipped"}
        return as_finding(breaches) if breaches and not is_skipped else None

    def _missing_handles(self, result: PhaseResult) -> Iterator[Breach]:
        for known in result.ranks if "batch-handle" in self._rules else ():
            issued = [one for one in self._traces.get(known.rank, ()) if isinstance(one, Issued)]
            if not (
                known.report and issued and issued[-1].batch not in (None, issued[-1].call.serial)
            ):
                continue
            call = issued[-1].call
            for failure in known.report.failures:
                if _TOO_FEW_HANDLES.match(failure.message):
                    place = (failure.path, failure.lineno, "")
                    yield Breach(
                        "batch-handle",
                        "batch_isend_irecv returns one handle for the whole batch",
                        "wait() for each handle that it returns, however many those are",
                        (
                            Witness(known.rank, call, call.line),
                            Witness(known.rank, failure.exception, place),
                        ),
                    )


def _followed(ledger: Ledger) -> dict[GroupKey, tuple[int, ...]]:
    """The members of each group of which every call has been seen."""
    states = [(key, state) for tally in ledger.tallies.values() for key, state in tally.items()]
    doubtful = {key for key, it in states if it.issued is None or it.gave_up or it.hidden}
    return {key: state.members for key, state in states if key not in doubtful}


def as_finding(breaches: Collection[Breach]) -> Finding:
    alike: dict[object, list[Breach]] = {}
    # What holds of every release comes first.
    for breach in sorted(breaches, key=lambda breach: breach.only_on == "torch 2.15"):
        alike.setdefault((breach.rule, breach.witnesses[0].line), []).append(breach)
    first, *rest = alike.values()
    rule = first[0].rule
    rows = [
        (it.rank, (_what(it), tables.place(it.line), it.role))
        for breach in first
        for it in breach.witnesses
    ]
    detail = [
        tables.by_rank(("call", "at", ""), rows),
        *([_MODELS] if first[0].only_on in get_args(Model) else []),
        f"Fix: {first[0].fix}.\n"
        f'To allow it: ranks(rules="nccl -{rule}"), or --c10d-rules=nccl,-{rule}',
        *(
            f"Also, at {tables.place(more[0].witnesses[0].line)}: {_headline(more[0])}"
            for more in rest[:_MOST_MORE]
        ),
    ]
    return Finding("wrong", _headline(first[0]), "\n\n".join(detail))


def _headline(breach: Breach) -> str:
    when = f"sometimes wrong ({breach.only_if})" if breach.only_if else "always wrong"
    if breach.only_on == "torch 2.15":
        when += " from torch 2.15"
    elif breach.only_on:
        when += f" on {breach.only_on} communicators"
    if breach.elsewhere_if:
        other = "eager" if breach.only_on == "lazy" else "lazy"
        when += f", and sometimes wrong ({breach.elsewhere_if}) on {other} ones"
    return f"on NCCL this is {when}: {breach.problem} [{breach.rule}]."


def _what(witness: Witness) -> str:
    return witness.what if isinstance(witness.what, str) else tables.describe(witness.what)
