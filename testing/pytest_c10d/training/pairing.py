"""Matches each parameter of a run with the same parameter of its reference. Pure."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .differences import Differs
from .records import ParameterUpdate

_MOST_NAMED = 5
Side = Sequence[ParameterUpdate]
"""The records of parameters that the ranks of one run have written in one step."""
_Named = dict[str, list[ParameterUpdate]]


class Pair(NamedTuple):
    """The records of one parameter, from all ranks of the run and of the reference."""

    name: str
    run: Side
    reference: Side


def is_named(name: str, pattern: str) -> bool:
    """Tells whether a pattern of `ignore` matches a name.

    A module's name stands for all its parameters.
    """
    return any(fnmatch.fnmatchcase(name, one) for one in (pattern, f"{pattern}.*"))


def pair(run: Side, reference: Side, ignore: Sequence[str]) -> list[Pair]:
    """Matches the parameters of one step on both sides, apart from those in `ignore`.

    Parameters are matched by name, or by order where pipeline stages have renumbered their layers.
    It raises `Differs` if only one side has updated a parameter.
    """

    def is_kept(one: ParameterUpdate) -> bool:
        return not any(is_named(name, pattern) for name in one.names for pattern in ignore)

    tied = {name: one.names[0] for one in (*run, *reference) if one.names[1:] for name in one.names}
    ours, theirs = (
        _grouped([*filter(is_kept, side)], lambda one: tied.get(one.names[0], one.names[0]))
        for side in (run, reference)
    )
    is_staged = [any(one.stage is not None for one in side) for side in (run, reference)]
    if any(is_staged) and (all(is_staged) or ours.keys() != theirs.keys()):
        # A stage that is a new Sequential numbers its layers from 0 again.
        by_order = _in_order(run), _in_order(reference)
        if _shapes(by_order[0]) == _shapes(by_order[1]) and _has_renumbered(run, reference):
            matched = zip(by_order[0].values(), by_order[1].items(), strict=True)
            pairs = (Pair(name, mine, others) for mine, (name, others) in matched)
            return [one for one in pairs if is_kept(one.reference[0])]
    for side, names in (
        ("this run", ours.keys() - theirs),
        ("the reference", theirs.keys() - ours),
    ):
        if names:
            raise Differs("one side", f"only {side} has updated {listed(sorted(names))}")
    return [Pair(name, _in_use(ours[name]), _in_use(others)) for name, others in theirs.items()]


def listed(names: Sequence[str]) -> str:
    """Joins the first few names with commas, and says how many more there are."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _grouped(side: Side, name_of: Callable[[ParameterUpdate], str]) -> _Named:
    grouped: _Named = {}
    for one in side:
        grouped.setdefault(name_of(one), []).append(one)
    return grouped


def _in_order(side: Side) -> _Named:
    """Groups one side's records by parameter, in the order of stages, models and positions."""
    ordered = sorted(
        side, key=lambda one: (one.stage or 0, one.model * (one.stage is None), one.position)
    )
    return _grouped(
        ordered, lambda one: f"stage{one.stage}." * (one.stage is not None) + one.names[0]
    )


def _shapes(named: _Named) -> list[tuple[int, ...]]:
    return [copies[0].before.whole_shape for copies in named.values()]


def _has_renumbered(run: Side, reference: Side) -> bool:
    """Tells whether the names cannot be those of the whole model.

    That is so if the two sides' names differ, or if several stages use the same name.
    """
    names = [{one.names[0] for one in side} for side in (run, reference)]
    return names[0] != names[1] or len(_in_order(run)) > len(names[0])


def _in_use(copies: Side) -> Side:
    """Returns the records of the ranks that really train a parameter.

    A pipeline stage's optimizer may hold the whole model, and never touch most of it.
    """
    is_trained = any(one.gradient for one in copies)
    return [
        one
        for one in copies
        if one.gradient or one.replicated_on or one.before.placements or not is_trained
    ]
