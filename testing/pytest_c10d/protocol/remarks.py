"""The record that this plugin adds to pytest's report of a phase.

xdist's workers send on nothing but reports, and only their plain values. So all that the summary
and the report files need travels in one dict on the report.
"""

from typing import TYPE_CHECKING, TypedDict, cast

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ATTRIBUTE = "c10d"

Gap = tuple[str, bool | None]
"""What a check has left out, and a flag: True if only NCCL's rules have left it out, False if the
diagnosis has too, and None if only the diagnosis has."""
LaunchReach = tuple[str, list[Gap]]
"""Why NCCL's rules did not apply to one launch, which is empty if they did, and its gaps."""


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
    """The description of the known failure that covers this one."""
    unsupported: str | None
    """The capability for lack of which the test was skipped."""
    notes: list[str]
    """Lines for the summary."""
    reach: list[LaunchReach]
    shaken: tuple[int, str]
    """How many variations ran, and why none could."""
    inline_values: list[tuple[str, int, str, str]]
    """The fields of each `InlineValue` that expecttest should write."""
    pretend_gpus: bool
    withheld: str
    """What pretend GPUs lack, for which the result was turned into a skip."""
    why_not_adopted: str


def remarks_of(report: object) -> Remarks:
    """Returns the remarks of a report, which are empty if nobody has made any."""
    return cast(Remarks, getattr(report, _ATTRIBUTE, {}))


def remark(report: object, **remarks: "Unpack[Remarks]") -> None:
    """Adds remarks to a report, in place of earlier ones of the same names."""
    setattr(report, _ATTRIBUTE, remarks_of(report) | remarks)
