"""Turns violations of NCCL's rules into the words of a report."""

from collections.abc import Collection

from ...protocol.trace import Site, Violation
from .. import tables

_MOST_MORE = 5
_MODELS = (
    "Communicators are eager from torch 2.15, and wherever init_process_group gets a device_id. "
    "Otherwise they are lazy."
)


def describe(violations: Collection[Violation]) -> tuple[str, str]:
    """Returns the headline and the detail of a report on the first violation, which names more."""
    alike: dict[object, list[Violation]] = {}
    # The violations that go wrong on every release of torch come first.
    for violation in sorted(violations, key=lambda violation: violation.from_release):
        alike.setdefault((violation.rule, violation.sites[0].line), []).append(violation)
    first, *rest = alike.values()
    rule = first[0].rule
    rows = [
        (it.rank, (_what(it), tables.place(it.line), it.role))
        for violation in first
        for it in violation.sites
    ]
    detail = [tables.by_rank(("call", "at", ""), rows)]
    if first[0].only_on:
        detail.append(_MODELS)
    detail += [
        f"Fix: {first[0].fix}.\n"
        f'To allow it: ranks(rules="nccl -{rule}"), or --c10d-rules=nccl,-{rule}',
        *(
            f"Also, at {tables.place(more[0].sites[0].line)}: {_headline(more[0])}"
            for more in rest[:_MOST_MORE]
        ),
    ]
    return _headline(first[0]), "\n\n".join(detail)


def _headline(violation: Violation) -> str:
    when = f"sometimes wrong ({violation.only_if})" if violation.only_if else "always wrong"
    if violation.from_release:
        when += f" from torch {violation.from_release}"
    elif violation.only_on:
        when += f" on {violation.only_on} communicators"
    if violation.elsewhere_if:
        other = "eager" if violation.only_on == "lazy" else "lazy"
        when += f", and sometimes wrong ({violation.elsewhere_if}) on {other} ones"
    return f"on NCCL this is {when}: {violation.problem} [{violation.rule}]."


def _what(site: Site) -> str:
    return site.what if isinstance(site.what, str) else tables.describe(site.what)
