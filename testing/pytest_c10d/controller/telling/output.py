"""Passes on what ranks have written: as they write it with -s, and otherwise to the report."""

import sys
from collections.abc import Sequence

import pytest

from ...launch.base import RankProcess
from ...launch.files import STREAMS, label


def echo(ranks: Sequence[RankProcess], *, unfinished: bool = False) -> None:
    """Prints the ranks' new lines, labelled by rank. `unfinished` includes a partial last line."""
    for number, rank in enumerate(ranks):
        for stream, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            if rank.started and (text := rank.files.take_lines(stream, unfinished=unfinished)):
                encoding = target.encoding or "utf-8"
                target.write(label(number, text).encode(encoding, "replace").decode(encoding))
                target.flush()


def add_sections(item: pytest.Item, when: str, ranks: Sequence[RankProcess]) -> None:
    """Adds the ranks' new output to the report of a phase. With `-s` it adds only their log."""
    is_live = item.config.getoption("capture") == "no"
    if is_live:
        echo(ranks, unfinished=True)
    streams = ("log",) if is_live else STREAMS
    for stream in streams:
        texts = (label(number, rank.files.take(stream)) for number, rank in enumerate(ranks))
        item.add_report_section(when, stream, "".join(texts))
