"""The names of everything that a backend may declare unsupported."""

import difflib
from collections.abc import Iterable, Sequence

from . import comm, timeouts, training

FEATURES = {**comm.FEATURES, **training.FEATURES, **timeouts.FEATURES}
NAMES = (*comm.OPERATIONS, *comm.DTYPES, *comm.REDUCE_OPS, *FEATURES)


def normalise(declared: Iterable[object]) -> frozenset[str]:
    """Check the names in a declaration, and give each combination one spelling."""
    if isinstance(declared, str):
        declared = [declared]
    return frozenset("+".join(sorted(_names(str(entry).split("+")))) for entry in declared)


def lacking(unsupported: Iterable[str], wanted: Iterable[object]) -> str | None:
    """The declaration that rules out using all the `wanted` names together, if one does."""
    names = _names(wanted)
    return min((entry for entry in unsupported if set(entry.split("+")) <= names), default=None)


def dtype(given: object) -> str:
    """The checked name of a dtype."""
    return _names([given], comm.DTYPES, "dtype").pop()


def _names(
    given: Iterable[object], choices: Sequence[str] = NAMES, kind: str = "capability"
) -> set[str]:
    # The last part, so that torch.int16 and ReduceOp.AVG can stand for their names.
    names = {str(one).strip().rpartition(".")[2] for one in given}
    names = {comm.SYNONYMS.get(name, name) for name in names}
    for name in sorted(names.difference(choices)):
        lowered = {known.lower(): known for known in choices}
        close = difflib.get_close_matches(name.lower(), lowered, n=1)
        hint = (
            f"did you mean {lowered[close[0]]!r}?" if close else f"choose from {', '.join(choices)}"
        )
        raise ValueError(f"unknown {kind} {name!r}; {hint}")
    return names
