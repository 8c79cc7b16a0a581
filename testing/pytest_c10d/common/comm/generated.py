"""Tests that run random programs of calls."""

import pytest
import torch.distributed as dist

from ... import World
from .kit.call import OPERATIONS
from .kit.marks import selected_by
from .kit.party import Party
from .kit.scope import scope_of
from .leaks import check_flat
from .programs import drawing, running

STEPS = 120
_PROGRAMS = 12
_STEPS_OF_EACH = 15


class GeneratedTests:
    """Tests of programs drawn from fixed seeds, for combinations that no other test has."""

    @selected_by(OPERATIONS)
    @pytest.mark.ranks(2, 3, 4, timeout=120)
    @pytest.mark.parametrize("seed", range(4))
    def test_generated_program(
        self, world: World, request: pytest.FixtureRequest, seed: int
    ) -> None:
        """Every call of a random program is right. `c10d-test fuzz` shrinks a failing program."""
        scope = scope_of(world.backend, request.node)
        program = drawing.draw(seed, world.size, STEPS, scope)
        if not program.steps:
            Party(world).end_unsupported("operation")
        running.run(world, program.steps)

    @selected_by(OPERATIONS)
    @pytest.mark.ranks(3, timeout=120)
    def test_generated_programs_leave_nothing_behind(
        self, world: World, request: pytest.FixtureRequest
    ) -> None:
        """After each program, a group's members agree on its sequence number, and nothing leaks."""
        scope = scope_of(world.backend, request.node)
        in_the_world: set[str] = set()

        def cycle(seed: int) -> None:
            steps = drawing.draw(f"leaks {seed}", world.size, _STEPS_OF_EACH, scope).steps
            if not steps:
                Party(world).end_unsupported("operation")
            everyone, *others = running.run_in_groups(world, steps, f"program {seed}")
            in_the_world.update(step.call.operation for step in steps if not step.group)
            if scope.counts_alike(in_the_world):
                everyone.check_sequence_numbers(f"program {seed}")
            for party in others:
                in_the_group = {s.call.operation for s in steps if s.group == party.members}
                if scope.counts_alike(in_the_group):
                    party.check_sequence_numbers(f"program {seed}")
            everyone.share()
            for party in others:
                dist.destroy_process_group(party.group)

        check_flat(world, "generated programs", _PROGRAMS, cycle)
