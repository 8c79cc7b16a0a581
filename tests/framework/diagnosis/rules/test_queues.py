"""The model of NCCL's queues against a scheduler that tries every step until none is left."""

import collections
import random
from typing import get_args

import pytest

from pytest_c10d.diagnosis.rules import order, queues, replay
from pytest_c10d.diagnosis.rules.queues import Overlap
from pytest_c10d.protocol.rules import Model, Rule
from pytest_c10d.protocol.trace import GroupState, GroupStates, TracedCall, Waited


def draw(chance, most=7, in_order=0.8):
    """Calls that all match on gloo, with each rank's own order across queues and its own waits."""
    world = tuple(range(chance.randint(2, 4)))
    groups = [(world, "0", 0), (world, "1", 0), (tuple(sorted(chance.sample(world, 2))), "2", 0)]
    programs, positions = [[] for _ in world], collections.Counter()
    for _ in range(chance.randint(1, most)):
        group = chance.choice(groups)
        members = group[0]
        op = chance.choice(
            ["all_reduce", "barrier", "broadcast", "reduce", "plain", "plain", "batch"]
        )
        steps = collections.defaultdict(list)
        if op in ("plain", "batch"):
            for _ in range(chance.randint(1, 3) if op == "batch" else 1):
                source, target = chance.sample(members, 2)
                steps[source].append(TracedCall("send", group, peer=target, tag=0))
                steps[target].append(TracedCall("recv", group, peer=source, tag=0))
        else:
            root = chance.choice(members) if op in ("broadcast", "reduce") else None
            steps = {
                rank: [TracedCall(op, group, position=positions[group], root=root)]
                for rank in members
            }
            positions[group] += 1
        for rank, calls in steps.items():
            program, is_late = programs[rank], chance.random() < in_order
            is_free = program and None in (program[-1][1][0].position, calls[0].position)
            is_free = is_free or (program and program[-1][1][0].group != group)
            program.insert(len(program) if is_late or not is_free else -1, (op == "batch", calls))
    traces = {}
    for rank, program in enumerate(programs):
        traces[rank], entries = [], []
        for is_batch, calls in program:
            entries.append(first := len(traces[rank]) + 1)
            for serial, call in enumerate(calls, first):
                known = {"group_size": len(call.group[0]), "is_batched": is_batch}
                traces[rank].append(call._replace(serial=serial, entry=first, **known))
            if chance.random() < 0.5:
                traces[rank].append(Waited(chance.choice(entries)))
    return traces


class Scheduler:
    def __init__(self, traces, overlap, model):
        self.overlap, self.traces, self.is_eager = overlap, traces, model == "eager"
        self.todo = {rank: collections.deque(trace) for rank, trace in traces.items()}
        self.queues = collections.defaultdict(collections.deque)
        self.stream = collections.defaultdict(set)
        self.holding = collections.defaultdict(set)
        self.arrived = collections.defaultdict(set)
        self.started, self.done = set(), set()

    def lane(self, rank, event):
        return event.group if self.is_eager else event.communicator(rank)

    def issued(self, rank):
        return [event for event in self.traces[rank] if isinstance(event, TracedCall)]

    def move_host(self, rank):
        if not self.todo[rank] or not self.holding[rank] <= self.done:
            return False
        event = self.todo[rank][0]
        if isinstance(event, Waited):
            self.stream[rank].add((rank, self.todo[rank].popleft().entry))
            return True
        lane, name = self.lane(rank, event), (rank, event.entry)
        users = {r for r in self.traces for it in self.issued(r) if self.lane(r, it) == lane}
        is_new = rank not in self.arrived[lane]
        self.arrived[lane].add(rank)
        if self.arrived[lane] != users and not self.is_eager:
            return is_new
        parts = [it for it in self.issued(rank) if it.entry == event.entry]
        for _ in parts:
            self.todo[rank].popleft()
        self.queues[rank, lane].append((name, parts, set(self.stream[rank])))
        if event.op == "barrier" or self.overlap == Overlap.NONE:
            self.holding[rank].add(name)
        return True

    def route(self, rank, lane, op, peer):
        on_lane = (it for it in self.issued(rank) if self.lane(rank, it) == lane)
        return [it for it in on_lane if (it.op, it.peer) == (op, peer)]

    def needs(self, rank, lane, part):
        call, is_buffered = part, self.overlap == Overlap.BUFFERED
        if call.op == "send" and is_buffered:
            return []
        if call.peer is not None:
            turn = self.route(rank, lane, call.op, call.peer).index(part)
            facing = self.route(call.peer, lane, "recv" if call.op == "send" else "send", rank)
            return [(call.peer, facing[turn].entry)]
        peers = call.group[0]
        if is_buffered and call.op == "broadcast":
            peers = [call.root]
        if is_buffered and call.op == "reduce" and rank != call.root:
            peers = []
        same = (call.group, call.position)
        return [
            (peer, it.entry)
            for peer in peers
            for it in self.issued(peer)
            if (it.group, it.position) == same
        ]

    def move_queue(self, rank, lane):
        if not self.queues[rank, lane]:
            return False
        name, parts, waited = self.queues[rank, lane][0]
        if name not in self.started and waited <= self.done:
            self.started.add(name)
            return True
        needed = {name, *(other for part in parts for other in self.needs(rank, lane, part))}
        if needed <= self.started:
            self.done.add(self.queues[rank, lane].popleft()[0])
        return name in self.done

    def hangs(self):
        while any(map(self.move_host, self.traces)) or any(
            self.move_queue(*key) for key in list(self.queues)
        ):
            pass
        return any(self.todo.values()) or any(self.queues.values())


@pytest.mark.parametrize("count", [120, pytest.param(900, marks=pytest.mark.exhaustive)])
def test_the_model_stalls_exactly_when_the_scheduler_hangs(count):
    seen = collections.Counter()
    for seed in range(count):
        traces = draw(random.Random(seed))
        hangs = {}
        for model in get_args(Model):
            entries = queues.entries_of([*traces.values()], model)
            hangs[model] = tuple(Scheduler(traces, overlap, model).hangs() for overlap in Overlap)
            assert (
                tuple(bool(queues.stall(entries, overlap)) for overlap in Overlap) == hangs[model]
            ), seed
            seen[model, sum(hangs[model])] += 1
        found = order.most_certain(
            [*order.replay([*traces.values()], {"crosswise", "group-order"})]
        )
        assert bool(found) == any(one[0] for one in hangs.values()), seed
        assert any(not it.only_if for it in found) == any(one[-1] for one in hangs.values()), seed
        for violation in found:
            assert len({site.rank for site in violation.sites}) > 1, seed
            for model in [violation.only_on] if violation.only_on else hangs:
                assert hangs[model][0 if violation.only_if else -1], seed
        if hangs["lazy"][0] != hangs["eager"][0]:
            assert {it.only_on for it in found} == {max(hangs, key=hangs.get)}, seed
        assert not list(order.replay([*traces.values()], {"dtype"})), seed
    assert min(seen["lazy", hung] for hung in range(4)) > count / 90
    assert min(seen["eager", hung] for hung in range(4)) > count / 90


def replayed(traces):
    """As the watch feeds it, a few records of each rank in turn. Also gives the most it held."""
    replaying, most = replay.Replay(get_args(Rule), len(traces)), 0
    for start in range(0, max(map(len, traces.values())), 5):
        for rank, trace in traces.items():
            for record in trace[start : start + 5]:
                replaying.add(rank, record)
        most = max(most, sum(map(len, replaying._held)))
    groups = {getattr(one, "group", None) for trace in traces.values() for one in trace}
    replaying.add(0, GroupStates(dict.fromkeys(groups, GroupState((), 0))))
    return replaying.run(), most


def test_a_replay_in_stretches_fails_exactly_what_a_whole_one_fails(monkeypatch):
    seen = collections.Counter()
    for seed in range(300):
        traces = draw(random.Random(seed), most=14, in_order=0.97)
        monkeypatch.setattr(replay, "_STRETCH", 10**6)
        whole, size = replayed(traces)
        monkeypatch.setattr(replay, "_STRETCH", 4)
        in_stretches, held = replayed(traces)
        assert bool(in_stretches) == bool(whole), seed
        seen[bool(whole)] += held < size
    assert min(seen.values()) > 20


def test_a_long_trace_is_not_held_and_an_early_violation_is_not_forgotten():
    group, traces = ((), "0", 0), {0: [], 1: []}
    for serial in range(1, 6000):
        for rank, trace in traces.items():
            call = TracedCall("all_reduce", group, 2, serial, serial=serial, entry=serial)
            if serial < 3:
                call = call._replace(op=["recv", "send"][serial - 1], position=None, peer=1 - rank)
            trace.append(call)
    found, most = replayed(traces)
    assert ({one.rule for one in found}, most < 2100) == ({"crosswise"}, True)
