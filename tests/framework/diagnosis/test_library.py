"""Tracing and diagnosis without pytest, on processes that the runner has not started."""

import sys
import time

import pytest

from pytest_c10d import tracing
from pytest_c10d.diagnosis import analyse, call_log, wording
from pytest_c10d.diagnosis.findings import Deadlock, Mismatch, Unmatched, Violations
from pytest_c10d.protocol.trace import GroupState, GroupStates, Status, TracedCall

PROGRAM = """
    import sys
    from pytest_c10d import diagnosis, tracing

    assert "torch" not in sys.modules
    tracing.attach("traces", rules=["reduce-op"])
    assert "pytest" not in sys.modules
    import torch, torch.distributed as dist

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    dist.all_reduce(torch.tensor([1]), dist.ReduceOp.BOR)
    dist.recv(torch.ones(1), 1 - rank)
"""
WORLD = ((), "0", 0)


def test_a_deadlock_and_a_violation_are_found_in_attached_processes(project):
    project.write("program.py", PROGRAM)
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    ranks = [project.python("program.py", rank, env=env) for rank in "10"]
    traces, give_up = [], time.monotonic() + 300
    try:
        while [getattr(one.status().call, "op", "") for one in traces] != ["recv"] * 2 or any(
            one.status().state != "waiting" for one in traces
        ):
            assert time.monotonic() < give_up and all(rank.poll() is None for rank in ranks)
            time.sleep(0.05)
            try:
                traces = traces or tracing.traces_in(project.folder / "traces", 2)
            except ValueError as error:
                assert "one trace for each of 2 ranks" in str(error)
        stuck, rules = analyse(traces, [one.status() for one in traces], rules=["reduce-op"])
    finally:
        for trace in traces:
            trace.close()
        for rank in ranks:
            rank.kill()
            print(project.finish(rank).output)
    assert (type(stuck), type(rules)) == (Deadlock, Violations)
    assert [(one.rank, one.call.op, one.waits_for) for one in stuck.stuck] == [
        (0, "recv", (1,)),
        (1, "recv", (0,)),
    ]
    assert "program.py:13" in wording.describe(stuck)[1]
    assert "refuses BOR" in wording.describe(rules)[0]


def world(size, odd):
    """One all_reduce, which the last rank makes otherwise or not at all."""
    members, traces, statuses = tuple(range(size)), [], []
    call = TracedCall("all_reduce", WORLD, size, 0, size=4, shape=(4,), dtype="int8", serial=1)
    for calls in [[call]] * (size - 1) + [[call._replace(**odd)] if odd is not None else []]:
        groups = {WORLD: GroupState(members, len(calls))}
        traces.append([*calls, GroupStates(groups)])
        statuses.append(Status("finished", groups=groups))
    return traces, statuses


@pytest.mark.parametrize(
    ("odd", "kinds"), [({}, []), ({"size": 5}, [Mismatch]), (None, [Unmatched])]
)
def test_findings_are_records(odd, kinds):
    assert [type(found) for found in analyse(*world(3, odd))] == kinds


def test_a_call_is_not_compared_with_every_other_ranks(monkeypatch):
    compared, compare = [], call_log._disagreement
    monkeypatch.setattr(call_log, "_disagreement", lambda *two: compared.append(1) or compare(*two))
    [found] = analyse(*world(500, {"dtype": "int32"}))
    assert (found.aspect, len(found.calls), len(compared)) == ("dtype", 500, 1)
