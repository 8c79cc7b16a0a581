"""The file through which a trace leaves its rank."""

import pytest

from pytest_c10d.protocol.trace import (
    GroupState,
    GroupStates,
    Refusal,
    Site,
    Status,
    TracedCall,
    Violation,
    Waited,
)
from pytest_c10d.tracing.ring import Reader, Writer

CALLS = [TracedCall("send", line=("x" * 999, 1, ""), serial=n) for n in range(10_000)]


@pytest.fixture
def ends(tmp_path):
    writer, reader = Writer(str(tmp_path / "trace")), Reader(str(tmp_path / "trace"))
    yield writer, reader
    writer.keep_all(False)
    reader.close()


def test_the_ring_wraps_without_growing_and_says_when_records_were_lost(ends, tmp_path):
    writer, reader = ends
    size = (tmp_path / "trace").stat().st_size
    read = []
    for start in range(0, len(CALLS), 500):
        for call in CALLS[start : start + 500]:
            writer.append(call)
        read += reader
    assert read == CALLS
    for call in CALLS:
        writer.append(call)
    assert reader.read().lost
    writer.append(Refusal(7))
    assert list(reader) == [Refusal(7)]
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [size]


def test_no_record_is_lost_for_the_rules_however_far_the_reader_is_behind(ends):
    writer, reader = ends
    writer.append(Refusal(7))
    assert list(reader) == [Refusal(7)]
    writer.keep_all(True)
    for call in CALLS:
        writer.append(call)
    assert list(reader) == CALLS


def test_each_kind_of_record_comes_back_as_it_was_written(ends):
    writer, reader = ends
    groups = {((0, 1), "1", 0): GroupState((0, 1), 3, oldest_unfinished=(2, "send"))}
    sites = (Site(0, CALLS[0], CALLS[0].line), Site(0, "sum", ("a.py", 1, ""), "reads it"))
    records = [
        CALLS[0],
        Waited(1),
        Refusal(1),
        GroupStates(groups),
        Violation("tags", "", "", sites),
    ]
    for record in records:
        writer.append(record)
    writer.publish(status := Status("waiting", call=CALLS[0], groups=groups))
    assert repr([*reader, reader.status()]) == repr([*records, status])
