"""The record that this plugin adds to pytest's report of a phase.

xdist's workers pass on only reports, and only the plain values in them. So all that the summary and
the report files need travels in one dict on the report.
"""

from typing import TYPE_CHECKING, TypedDict, cast

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ATTRIBUTE = "c10d"

Gap = tuple[str, bool | None]
"""Something that a check has left out, in words, and a flag that says which check.

The flag is True if only NCCL's rules have left it out, False if the diagnosis has too, and None if
only the diagnosis has.
"""
LaunchReach = tuple[str, list[Gap]]
"""How far the checks reached in one launch.

It has the reason why NCCL's rules did not apply, which is empty if they did, and the gaps.
"""


class Labels(TypedDict, total=False):
    """The values that place a test in the tables of a report."""

    area: str
    backend: str
    world_size: int
    operation: str
    dtype: str
    reduce_op: str


class Remarks(TypedDict, total=False):
    """What the plugin knows of a phase, beyond pytest's own fields."""

    labels: Labels
    is_ranked: bool
    """Whether ranks had a part in the test."""
    kind: str
    """How the phase failed: wrong, error, hang or crash."""
    misuse: str | None
    """The message of a failure that is a mistake in using this plugin."""
    known_failure: str | None
    """The description of the known failure that covers the phase's failure."""
    unsupported: str | None
    """The capability for lack of which the test was skipped."""
    notes: list[str]
    """Lines for the summary."""
    reach: list[LaunchReach]
    shaken: tuple[int, str]
    """How many variations ran, and the reason if the test could not be shaken."""
    inline_values: list[tuple[str, int, str, str]]
    """The fields of each `InlineValue` that expecttest should write."""
    pretend_gpus: bool
    withheld: str
    """What pretend GPUs lack, if the result was turned into a skip for that reason."""
    why_not_adopted: str


def remarks_of(report: object) -> Remarks:
    """Returns the remarks of a report, which are empty if nobody has made any."""
    return cast(Remarks, getattr(report, _ATTRIBUTE, {}))


def remark(report: object, **remarks: "Unpack[Remarks]") -> None:
    """Adds remarks to a report, in place of any earlier remarks with the same names."""
    setattr(report, _ATTRIBUTE, remarks_of(report) | remarks)
