import pytest

from pytest_c10d import World
from pytest_c10d.marks import known_failures

from .kit.call import OPERATIONS
from .kit.marks import selected_by
from .kit.party import Party
from .programs import drawing, running
from .programs.scope import Scope

STEPS = 120


class GeneratedTests:
    """Programs drawn from fixed seeds, for the combinations that no hand-written test has."""

    @selected_by(OPERATIONS)
    @pytest.mark.ranks(2, 3, 4, timeout=120)
    @pytest.mark.parametrize("seed", range(4))
    def test_generated_program(
        self, world: World, request: pytest.FixtureRequest, seed: int
    ) -> None:
        """Every call of a random program is right. `c10d-test fuzz` shrinks one that fails."""
        scope = Scope(world.backend, known_failures.entries_for(request.node, None))
        program = drawing.draw(seed, world.size, STEPS, scope)
        if not program.steps:
            Party(world).end_unsupported("operation")
        running.run(world, program.steps)
