"""The record of what a rank's model has been given between two steps."""

from typing import NamedTuple

Sample = tuple[str, ...]
"""The digests of one row of a batch: whole, and then without what may be padding at either end."""


class Seen(NamedTuple):
    """The samples and losses between two steps. All are empty if the program called no module."""

    samples: tuple[Sample, ...] = ()
    row_length: int = 0
    checksum: int = 0
    """A checksum of all elements in any order, for batches whose rows are not their samples."""
    losses: tuple[str, ...] = ()
    """The digests of the values from which each backward pass has started."""

    def __add__(self, later: "Seen") -> "Seen":  # type: ignore[override]
        return Seen(
            self.samples + later.samples,
            self.row_length or later.row_length,
            (self.checksum + later.checksum) % 2**64,
            self.losses + later.losses,
        )
