"""Finds deadlocks, mismatches and violations of NCCL's rules in traces, without pytest or torch.

`analyse` looks at the traces once, and `watch.Watch` follows ranks that are running.
`wording.describe` turns a finding into words.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence

from ..protocol.rules import Rule
from ..protocol.trace import Record, Status
from . import deadlock, unmatched
from .call_log import CallLog
from .drift import ReplicaLog
from .findings import Deadlock, Finding, Violations
from .rules.replay import Replay


def analyse(
    traces: Sequence[Iterable[Record]],
    statuses: Sequence[Status],
    *,
    rules: Collection[Rule] = (),
    seconds_left: float = 60,
) -> list[Finding]:
    """Returns what one look at the ranks' traces and statuses finds.

    Give both in rank order. The statuses must have been read before the traces, and must all have
    been true at one moment. A wait that will time out by itself within `seconds_left` is no
    deadlock.
    """
    log = CallLog(len(traces))
    replay = Replay(rules, len(traces))
    replicas = ReplicaLog(rules)
    # The traces are read side by side. Reading a whole trace first would leave all of its calls
    # open at once.
    for records in itertools.zip_longest(*traces):
        for rank, record in enumerate(records):
            if record:
                log.add(rank, record)
                replay.add(rank, record)
                replicas.add(rank, record)
    log.settle(but_for=[rank for rank, status in enumerate(statuses) if status.state == "running"])
    stuck = deadlock.find(log, statuses, seconds_left)
    found: Finding | None = log.found_mismatch()
    if stuck and all(one.proven for one in stuck):
        found = Deadlock(stuck, statuses, log.found_mismatch(), log.history())
    has_ended = all(status.state == "finished" for status in statuses)
    found = found or (unmatched.find(log) if has_ended else None)
    violations = replay.take(range(len(traces)))
    if has_ended and not found:
        violations += replay.run()
    drift = replicas.take(is_whole=has_ended and not found)
    return [one for one in (found, Violations(violations) if violations else None, drift) if one]
