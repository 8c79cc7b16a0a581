"""The file through which a trace leaves its rank."""

from pytest_c10d.protocol.trace import Call, Refusal
from pytest_c10d.tracing.ring import Reader, Writer


def test_the_ring_wraps_without_growing_and_says_when_records_were_lost(tmp_path):
    path = tmp_path / "trace"
    writer, reader = Writer(str(path)), Reader(str(path))
    size = path.stat().st_size
    calls = [Call("send", line=("x" * 999, 1), serial=n) for n in range(10_000)]
    read = []
    for start in range(0, len(calls), 500):
        for call in calls[start : start + 500]:
            writer.append(tuple(call))
        read += reader.news().records
    assert read == calls
    for call in calls:
        writer.append(tuple(call))
    assert reader.news().lost
    writer.append((7,))
    assert reader.news().records == [Refusal(7)]
    assert path.stat().st_size == size
    reader.close()
