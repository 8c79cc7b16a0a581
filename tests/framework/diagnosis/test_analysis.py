"""The analysis against a simulator of ranks. Seeded; no process is started."""

import collections
import itertools
import random
from dataclasses import dataclass, replace

import pytest

from pytest_c10d.diagnosis import deadlock, wording
from pytest_c10d.diagnosis.call_log import CallLog
from pytest_c10d.diagnosis.findings import Deadlock
from pytest_c10d.protocol.trace import ANY_SOURCE, GroupState, Refusal, Status, TracedCall

SEEDS = range(200)


@dataclass(frozen=True)
class Step:
    """Issues a call, or with op "wait" waits for the call that has the same label."""

    op: str
    label: int
    group: tuple = ()
    size: int = 1
    root: int | None = None
    peer: int | None = None
    tag: int | None = None
    from_cpp: bool = False
    dtype: str = "float32"
    members: tuple = ()
    """Of a new_group, which here never blocks."""


def correct_programs(chance, *, with_cpp):
    """Every rank follows one global order of calls, and waits for each at once or later."""
    world = tuple(range(chance.randint(2, 5)))
    groups = [world, *(tuple(sorted(chance.sample(world, 2))) for _ in range(2))]
    programs = [[] for _ in world]
    later = [[] for _ in world]
    for label in range(chance.randint(1, 12)):
        group = chance.choice(groups)
        op = chance.choice(["all_reduce", "broadcast", "barrier", "gather", "transfer"])
        call = Step(op, label, group, chance.randint(1, 2))
        if chance.random() < 0.15:
            making = Step("new_group", -label - 1, members=chance.choice(groups))
            for program in programs:
                program.append(making)
        if op == "transfer":
            source, target = chance.sample(group, 2)
            call = replace(call, tag=chance.randint(0, 1))
            calls = {
                source: replace(call, op="send", peer=target),
                target: replace(call, op="recv", peer=source),
            }
        else:
            call = replace(
                call, root=chance.choice(group) if op in ("broadcast", "gather") else None
            )
            calls = {r: replace(call, from_cpp=with_cpp and chance.random() < 0.3) for r in group}
        for rank, own in calls.items():
            programs[rank].append(own)
            (programs if chance.random() < 0.7 else later)[rank].append(Step("wait", label))
    return [now + then for now, then in zip(programs, later, strict=True)], set(groups)


def spoil(programs, chance):
    program = chance.choice([program for program in programs if program])
    at = chance.choice([at for at, step in enumerate(program) if step.op != "wait"])
    issues = [at for at, step in enumerate(program) if step.op not in ("wait", "new_group")]
    step, how = program[at], chance.choice(["drop", "swap", "change"])
    if step.members:
        how = chance.choice(["drop", "members"])
    if how == "members":
        program[at] = replace(step, members=step.members[1:])
    elif how == "swap" and len(issues) > 1:
        other = chance.choice([index for index in issues if index != at])
        first, second = program[at], program[other]
        program[at] = replace(second, label=first.label)
        program[other] = replace(first, label=second.label)
    elif how == "change" and step.tag is not None:
        changes = [{"tag": step.tag + 2}, {"size": step.size + 2}, {"dtype": "int32"}]
        program[at] = replace(step, **chance.choice(changes))
    elif how == "change":
        other_op = replace(step, op="all_gather", root=None)
        program[at] = chance.choice([replace(step, size=step.size + 2), other_op])
    else:
        program[:] = [one for one in program if one.label != step.label]


class Simulation:
    """A backend that finishes a call only once all its partners have issued theirs."""

    def __init__(self, programs, groups):
        self.programs = [collections.deque(program) for program in programs]
        self.groups = groups
        self.log = CallLog(len(programs))
        self.queues = collections.defaultdict(list)
        self.issued = [{} for _ in programs]
        self.made = [[] for _ in programs]

    def queue(self, rank, step):
        if step.tag is None:
            return self.queues[rank, step.group]
        return self.queues[rank, step.group, step.op, step.peer, step.tag]

    def partners(self, rank, step, index):
        if step.tag is None:
            queues = [self.queues[member, step.group] for member in step.group]
        else:
            facing = replace(step, op="recv" if step.op == "send" else "send", peer=rank)
            queues = [self.queue(step.peer, facing)]
        return [queue[index] if index < len(queue) else None for queue in queues]

    def can_move(self, rank):
        if not self.programs[rank]:
            return False
        if self.programs[rank][0].op != "wait":
            return True
        step, index, _ = self.issued[rank][self.programs[rank][0].label]
        partners = self.partners(rank, step, index)
        if None in partners:
            return False
        return step.tag is not None or len({(one.op, one.root) for one in partners}) == 1

    def move(self, rank):
        step = self.programs[rank].popleft()
        if step.op == "wait":
            return
        if step.members:
            making = (key_of(()), str(len(self.made[rank])), step.members)
            self.log.add(rank, TracedCall("new_group", making=making))
            self.made[rank].append(step.members)
            return
        queue = self.queue(rank, step)
        call = TracedCall(
            step.op,
            key_of(step.group),
            len(step.group),
            position=len(queue) if step.tag is None else None,
            hidden=self.state(rank, step.group).hidden,
            size=step.size,
            shape=(step.size,),
            dtype=step.dtype,
            root=step.root,
            peer=step.peer,
            tag=step.tag,
            serial=len(self.issued[rank]),
        )
        self.issued[rank][step.label] = (step, len(queue), call)
        queue.append(step)
        if not step.from_cpp:
            self.log.add(rank, call)

    def state(self, rank, group):
        queue = self.queues[rank, group]
        return GroupState(group, len(queue), sum(step.from_cpp for step in queue))

    def status(self, rank):
        groups = {key_of(g): self.state(rank, g) for g in self.groups if rank in g}
        if not self.programs[rank]:
            return Status("finished", groups=groups)
        if self.programs[rank][0].op != "wait":
            return Status("running")
        step, _, call = self.issued[rank][self.programs[rank][0].label]
        if step.from_cpp:
            return Status("inside_torch", groups=groups)
        return Status("waiting", call=call, groups=groups)

    def transfers(self):
        """Each send that has met its receive, with it."""
        return [
            (step, receive)
            for rank, issued in enumerate(self.issued)
            for step, index, _ in issued.values()
            if step.op == "send"
            for receive in filter(None, self.partners(rank, step, index))
        ]

    def is_mismatched(self):
        if any(len(set(lists) - {None}) > 1 for lists in itertools.zip_longest(*self.made)):
            return True
        if any(a.dtype != b.dtype or a.size > b.size for a, b in self.transfers()):
            return True
        return any(
            len({(one.op, one.root, one.size) for one in self.partners(rank, step, index) if one})
            > 1
            for rank, issued in enumerate(self.issued)
            for step, index, _ in issued.values()
            if step.tag is None
        )

    def run(self, chance):
        """Yields the analysis at every point of one interleaving, and whether a rank can move."""
        while True:
            ranks = range(len(self.programs))
            movable = [rank for rank in ranks if self.can_move(rank)]
            self.log.settle()
            self.statuses = [self.status(rank) for rank in ranks]
            yield deadlock.find(self.log, self.statuses, 100), bool(movable)
            if not movable:
                return
            self.move(chance.choice(movable))


def key_of(group):
    return (tuple(group), "", 0)


@pytest.mark.parametrize("with_cpp", [False, True])
def test_correct_programs_never_raise_an_alarm(with_cpp):
    for seed in SEEDS:
        chance = random.Random(seed)
        programs, groups = correct_programs(chance, with_cpp=with_cpp)
        for _ in range(3):
            simulation = Simulation(programs, groups)
            for stuck, _ in simulation.run(chance):
                # A stop inside torch is only a suspicion, which the watch weighs by processor use.
                assert not stuck or any(s.state == "inside_torch" for s in simulation.statuses), (
                    seed
                )
                assert not (stuck and all(one.proven for one in stuck)), seed
                assert simulation.log.mismatch is None, seed
                assert not simulation.log.oversized, seed
            assert not any(simulation.programs), seed


def test_spoilt_programs_are_flagged_exactly_when_stuck_or_mismatched():
    seen = collections.Counter()
    for seed in range(3 * len(SEEDS)):
        chance = random.Random(seed)
        programs, groups = correct_programs(chance, with_cpp=False)
        spoil(programs, chance)
        simulation = Simulation(programs, groups)
        for stuck, can_move in simulation.run(chance):
            mismatched = simulation.is_mismatched()
            assert (simulation.log.mismatch is not None) == mismatched, seed
            assert not (stuck and can_move and not mismatched), seed
        is_stuck = any(simulation.programs)
        assert bool(stuck) == is_stuck or mismatched, seed
        if stuck:
            log = simulation.log
            found = Deadlock(stuck, simulation.statuses, log.found_mismatch(), log.history())
            assert wording.describe(found)[0].startswith("deadlock: ")
        seen[is_stuck, mismatched] += 1
        is_oversized = any(a.size < b.size for a, b in simulation.transfers())
        assert bool(simulation.log.oversized) == is_oversized, seed
        seen["oversized"] += is_oversized
        if found := simulation.log.found_mismatch():
            assert wording.describe(found)[0].startswith("mismatch in ")
            seen[found.aspect, next(iter(found.calls.values())).tag is not None] += 1
    assert all(seen[it] for it in ["oversized", ("making", False), ("dtype", True), ("size", True)])
    assert min(seen[case] for case in [(True, True), (True, False), (False, True)]) > 20


def test_a_wait_that_times_out_before_the_deadline_is_no_deadlock():
    group = key_of((0, 1))
    call = TracedCall("barrier", group, 2, 0)
    statuses = [
        Status("waiting", call=call, gives_up_in=5, groups={group: GroupState((0, 1), 1)}),
        Status("finished", groups={group: GroupState((0, 1), 0)}),
    ]
    assert not deadlock.find(CallLog(2), statuses, seconds_left=6)
    assert deadlock.find(CallLog(2), statuses, seconds_left=4)


def test_a_receive_from_anybody_in_a_group_of_one_names_no_deadlock():
    log, group = CallLog(1), key_of((0,))
    call = TracedCall("recv", group, 1, None, serial=1, peer=ANY_SOURCE)
    log.add(0, call)
    log.settle()
    statuses = [Status("waiting", call=call, groups={group: GroupState((0,), 0)})]
    assert not deadlock.find(log, statuses, seconds_left=60)


def test_a_refused_call_is_not_compared():
    log, group = CallLog(2), key_of((0, 1))
    log.add(0, TracedCall("all_gather", group, 2, 0, serial=1))
    log.add(1, TracedCall("barrier", group, 2, 0, serial=1))
    log.add(0, Refusal(1))
    log.add(0, TracedCall("barrier", group, 2, 0, serial=2))
    log.settle()
    assert log.mismatch is None
