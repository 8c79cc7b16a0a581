"""Turns what the probes saw into the shortest true list of what is unsupported. It does no I/O."""

import itertools
from collections.abc import Collection, Iterable

Use = tuple[str, ...]
"""Capabilities that were used together. The capability that best explains a refusal is first."""


def shortest(refused: Collection[Use], others: Iterable[Use]) -> list[str]:
    """Returns the names and combinations that rule out every refused use, and no other use."""
    allowed = {frozenset(part) for use in others for part in _parts(use)}
    # Plain sums come first, because a refused dtype explains more than its refused PRODUCT does.
    uses = sorted(refused, key=lambda use: ("SUM" not in use and len(use) > 2, use))
    chosen: list[Use] = []
    for length in range(1, max(map(len, uses), default=0) + 1):
        for use in uses:
            if not any(set(entry) <= set(use) for entry in chosen):
                parts = itertools.combinations(use, length)
                chosen += itertools.islice((p for p in parts if frozenset(p) not in allowed), 1)
    return ["+".join(entry) for entry in sorted(chosen, key=lambda entry: (len(entry), entry))]


def _parts(use: Use) -> Iterable[Use]:
    """Returns every non-empty combination of the capabilities in a use."""
    sizes = range(1, len(use) + 1)
    return itertools.chain.from_iterable(itertools.combinations(use, size) for size in sizes)
