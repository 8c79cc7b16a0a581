"""Passes on what ranks have written: as they write it with -s, and otherwise to the report."""

import sys
from collections.abc import Sequence

import pytest

from ...launch.base import RankProcess
from ...launch.files import STREAMS, label


def echo(ranks: Sequence[RankProcess], *, unfinished: bool = False) -> None:
    for number, rank in enumerate(ranks):
        for stream, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            if rank.started and (text := rank.files.take_lines(stream, unfinished=unfinished)):
                encoding = target.encoding or "utf-8"
                target.write(label(number, text).encode(encoding, "replace").decode(encoding))
                target.flush()


def add_sections(item: pytest.Item, when: str, ranks: Sequence[RankProcess]) -> None:
    if is_live := item.config.getoption("capture") == "no":
        echo(ranks, unfinished=True)
    for stream in ("log",) if is_live else STREAMS:
        texts = (label(number, rank.files.take(stream)) for number, rank in enumerate(ranks))
        item.add_report_section(when, stream, "".join(texts))
