import pytest

from ... import World
from .kit.call import OPERATIONS
from .kit.marks import selected_by
from .kit.party import Party
from .kit.scope import scope_of
from .programs import drawing, running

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
        scope = scope_of(world.backend, request.node)
        program = drawing.draw(seed, world.size, STEPS, scope)
        if not program.steps:
            Party(world).end_unsupported("operation")
        running.run(world, program.steps)
