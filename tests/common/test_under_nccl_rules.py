"""The bases on gloo, with NCCL's capabilities and under its rules. What would hang there fails."""

import dataclasses

import pytest

from pytest_c10d import GLOO, NCCL, common, requires_gloo
from pytest_c10d.common.comm.kit.party import Party

AS_NCCL = dataclasses.replace(GLOO, unsupported={*GLOO.unsupported, *NCCL.unsupported})
pytestmark = [requires_gloo, pytest.mark.ranks(rules="nccl")]


@pytest.fixture(autouse=True)
def refusals_are_taken_on_trust(monkeypatch):
    """Gloo would make the call that NCCL refuses."""

    def confirm(party, names, action):
        party.end_unsupported("+".join(names))

    monkeypatch.setattr(Party, "confirm_unsupported", confirm)


# Some tests pass such arguments on purpose, and accept an error. Neither rule is about a hang.
@pytest.mark.ranks(rules="-layout -reduce-op")
class TestComm(common.AbstractCommTest):
    backend = AS_NCCL

    # The orders cross on purpose, with messages small enough for NCCL's buffers.
    @pytest.mark.ranks(rules="-group-order")
    def test_send_stays_in_its_group(self, world):
        super().test_send_stays_in_its_group(world)


class TestDistributedDataParallel(common.AbstractDistributedDataParallelTest):
    backend = AS_NCCL


class TestDeviceMesh(common.AbstractDeviceMeshTest):
    backend = AS_NCCL
