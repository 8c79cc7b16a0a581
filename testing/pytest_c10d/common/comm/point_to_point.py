"""Tests of `send`, `recv` and `batch_isend_irecv`."""

import itertools
from typing import Any

import pytest
import torch
import torch.distributed as dist

from ... import World
from .. import peers
from ..guarded import Guarded, poison
from ..seeded import Wanted, seeded
from .kit.marks import needing
from .kit.party import Party, subgroups

# Some of these tags are equal in their low 8, 15 or 16 bits, or start with the same digits.
_TAGS = (0, 1, 11, 256, 257, 2**15 + 1, 2**16, 2**16 + 1)


class _Mail:
    """One rank's messages, whose contents both ends can rebuild from a message's name."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._dtype = getattr(torch, Party(world).call("send").dtype)
        self._expected: list[tuple[str, Guarded, torch.Tensor]] = []
        self._sent: list[torch.Tensor] = []

    def message(self, name: str, length: int = 19) -> torch.Tensor:
        """Returns the tensor to send under this name, and keeps it alive."""
        self._sent.append(seeded(self._dtype, (length,), name).to(self._world.device))
        return self._sent[-1]

    def room_for(self, name: str, length: int = 19) -> torch.Tensor:
        """Returns a tensor to receive the named message in, which `check` later examines."""
        wanted = seeded(self._dtype, (length,), name)
        self._expected.append((name, Guarded(poison(wanted), self._world.device), wanted))
        return self._expected[-1][1].tensor

    def check(self, works: Any = ()) -> None:
        """Waits for the handles, and checks that each expected message has arrived."""
        __tracebackhide__ = True
        for work in works:
            work.wait()
        for name, buffer, wanted in self._expected:
            buffer.check(Wanted(wanted), f"recv of {name}", self._world.rank)


class PointToPointTests:
    """Tests of which receive gets which message."""

    @pytest.mark.ranks(4)
    @needing("send")
    def test_isend_irecv_all_pairs(self, world: World) -> None:
        """Every rank can have a transfer in flight to and from every other."""
        mail = _Mail(world)
        works = []
        # All ranks use one order, which a backend that runs transfers on a stream needs.
        for source, target in itertools.permutations(range(world.size), 2):
            name = f"the message from {source} to {target}"
            if world.rank == source:
                works.append(dist.isend(mail.message(name), target))
            elif world.rank == target:
                works.append(dist.irecv(mail.room_for(name), source))
        mail.check(works)

    @pytest.mark.ranks(3)
    @needing("send")
    def test_recv_picks_its_source(self, world: World) -> None:
        """A receive takes the named rank's message, though another rank's came earlier."""
        party = Party(world)
        mail = _Mail(world)
        for first, second in [(1, 2), (2, 1)]:
            names = {rank: f"rank {rank}'s message when {first} is late" for rank in (1, 2)}
            party.let_be_late(first)
            if world.rank:
                dist.send(mail.message(names[world.rank]), 0)
                continue
            senders = [dist.recv(mail.room_for(names[rank]), rank) for rank in (first, second)]
            mail.check()
            assert senders == [first, second], f"recv from {first, second} returned {senders}"

    @needing("send", "tags")
    def test_recv_picks_its_tag(self, world: World) -> None:
        """A receive selects messages by tag in any order. Messages of one tag keep their order."""
        mail = _Mail(world)
        works = []
        tags = _TAGS[::-1] if world.rank else _TAGS
        for turn in range(2):
            for tag in tags:
                name = f"message {turn} with tag {tag}"
                if world.rank:
                    works.append(dist.irecv(mail.room_for(name), 0, tag=tag))
                else:
                    works.append(dist.isend(mail.message(name), 1, tag=tag))
        mail.check(works)

    @needing("batch_isend_irecv", "tags")
    def test_batch_isend_irecv_tags(self, world: World) -> None:
        """Each transfer of a batch keeps its own tag."""
        party = Party(world)
        mail = _Mail(world)
        peer = 1 - world.rank
        ops = [
            dist.P2POp(dist.isend, mail.message(f"tag {tag} from {world.rank}"), peer, tag=tag)
            for tag in (1, 2, 3)
        ]
        ops += [
            dist.P2POp(dist.irecv, mail.room_for(f"tag {tag} from {peer}"), peer, tag=tag)
            for tag in (3, 1, 2)
        ]
        party.let_be_late(1)
        mail.check(dist.batch_isend_irecv(ops))

    @needing("batch_isend_irecv")
    def test_batch_isend_irecv_one_way(self, world: World) -> None:
        """A batch of receives alone waits for a late sender, with no send to hold it back."""
        party = Party(world)
        mail = _Mail(world)
        for sender in range(world.size):
            names = [f"part {part} from rank {sender}" for part in range(2)]
            if world.rank == sender:
                ops = [dist.P2POp(dist.isend, mail.message(name), 1 - sender) for name in names]
            else:
                ops = [dist.P2POp(dist.irecv, mail.room_for(name), sender) for name in names]
            party.let_be_late(sender)
            mail.check(dist.batch_isend_irecv(ops))

    @pytest.mark.ranks(3)
    @needing("batch_isend_irecv")
    def test_batch_isend_irecv_ring(self, world: World) -> None:
        """A batch's data is there in order after its waits, whichever rank of a ring is late."""
        party = Party(world)
        mail = _Mail(world)
        before = (world.rank - 1) % world.size
        after = (world.rank + 1) % world.size
        for late in range(world.size):
            ops = []
            for part, length in enumerate([19, 19, 70001]):
                name = f"part {part} of round {late} from rank"
                ops.append(
                    dist.P2POp(dist.irecv, mail.room_for(f"{name} {before}", length), before)
                )
                ops.append(
                    dist.P2POp(dist.isend, mail.message(f"{name} {world.rank}", length), after)
                )
            party.let_be_late(late)
            mail.check(dist.batch_isend_irecv(ops))

    @pytest.mark.ranks(3)
    @needing("send")
    def test_recv_from_any_source(self, world: World) -> None:
        """Without a source, a receive takes the first message and returns its sender's rank."""
        party = Party(world)
        if not world.backend.supports("recv", "any_source"):
            room = _Mail(world).room_for("a message from anyone")
            party.confirm_unsupported(["recv", "any_source"], lambda: dist.recv(room))
        _check_any_source(party)

    @pytest.mark.ranks(3)
    @needing("send", "any_source", "tags")
    def test_recv_from_any_source_picks_its_tag(self, world: World) -> None:
        """A receive without a source still leaves the messages of other tags alone."""
        party = Party(world)
        mail = _Mail(world)
        party.let_be_late(2)
        if world.rank:
            dist.send(mail.message(f"tag {world.rank}"), 0, tag=world.rank)
            return
        senders = [dist.recv(mail.room_for(f"tag {tag}"), tag=tag) for tag in (2, 1)]
        mail.check()
        assert senders == [2, 1], f"recv of the tags of ranks 2 and 1 returned {senders}"

    @pytest.mark.ranks(4)
    @needing("send", "any_source", "subgroups")
    def test_recv_from_any_source_in_subgroup(self, world: World) -> None:
        """A receive without a source returns its sender's global rank, even in a subgroup."""
        for party in subgroups(world, (1, 2, 3)):
            _check_any_source(party)
        Party(world).share()

    @needing("send", "subgroups")
    def test_send_stays_in_its_group(self, world: World) -> None:
        """Two groups of the same ranks do not take each other's messages."""
        party = Party(world)
        mail = _Mail(world)
        groups = {"the first group": world.new_group(), "the second group": world.new_group()}
        for group in groups.values():
            # This call connects the ranks, for which a backend may block.
            Party(world, group=group).check(party.call("send"))
        if world.rank:
            mail.check([dist.irecv(mail.room_for(n), 0, groups[n]) for n in reversed(groups)])
        else:
            mail.check([dist.isend(mail.message(n), 1, groups[n]) for n in groups])

    @pytest.mark.ranks(3)
    @needing("send", "all_reduce")
    def test_send_between_collectives(self, world: World) -> None:
        """Transfers that leave a rank out do not put the ranks' collectives out of step."""
        party = Party(world)
        mail = _Mail(world)
        for source, target in [(0, 1), (0, 1), (2, 1)]:
            name = f"the message from {source} to {target}"
            if world.rank == source:
                dist.send(mail.message(name), target)
            elif world.rank == target:
                dist.recv(mail.room_for(name), source)
            mail.check()
            party.check(party.call("all_reduce", shape=(19,), seed=source))

    @pytest.mark.ranks(diagnose=False)
    @needing("send")
    def test_send_peer_is_checked(self, world: World) -> None:
        """Sending to oneself, naming no peer, or naming a peer in both ways raises ValueError."""
        tensor = _Mail(world).message("refused")
        peer = 1 - world.rank
        both = {"dst": peer, "group_dst": peer}
        for arguments in ({"dst": world.rank}, {"group_dst": world.rank}, {}, both):
            with pytest.raises(ValueError):
                dist.send(tensor, **arguments)  # type: ignore[arg-type]
        with pytest.raises(ValueError):
            dist.recv(tensor, src=peer, group_src=peer)


def _check_any_source(party: Party) -> None:
    """Checks that receives without a source get each message, and name its sender."""
    __tracebackhide__ = True
    world = party.world
    mail = _Mail(party.world)
    first, receiver, last = party.members
    for turn, sender in enumerate([last, first, last]):
        name = f"message {turn}, from rank {sender}"
        if world.rank == sender:
            if turn:
                peers.hear(world, f"received/{turn - 1}")
            dist.send(mail.message(name), receiver, party.group)
        elif world.rank == receiver:
            told = dist.recv(mail.room_for(name), group=party.group)
            peers.tell(world, f"received/{turn}")
            mail.check()
            assert told == sender, f"recv of {name} returned {told} as the sender"
