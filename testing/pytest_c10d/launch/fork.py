"""Forks each rank from one of two templates, whose hash seeds and loaded values differ."""

from collections.abc import Collection, Sequence

from ..errors import StartError
from ..protocol.orders import Seat, Startup
from ..protocol.reports import Imports
from ..protocol.template import TemplateReady, is_torchs_own
from . import torchrun_env
from .base import Launcher, RankProcess
from .template import REAP_SECONDS, ForkedRank, Template
from .workspace import Workspace


class ForkLauncher(Launcher):
    """Starts a template when a rank needs it, and again if it is lost or unsafe to fork."""

    def __init__(self, workspace: Workspace, startup: Startup) -> None:
        super().__init__(self._fork)
        self._workspace, self._startup = workspace, startup
        self._templates: dict[Seat, Template] = {}
        self._learnt: dict[str, None] = {}
        """The modules that ranks had to import, in order."""
        self._refused: set[str] = set()
        self._varying = set(torchrun_env.FOR_EACH_RANK)
        self.variables_read: frozenset[str] = frozenset()
        """The variables that the templates' preloaded packages have read."""

    def warm_up(self, seats: Sequence[Seat]) -> list[Template]:
        """Begin to start the templates of these seats."""
        sides = dict.fromkeys(_sides(seats))
        for side in sides:
            if side in self._templates and self._templates[side].has_failed():
                self._templates.pop(side).close()
            if side not in self._templates:
                self._templates[side] = Template(self._workspace, self._startup, side)
        return [self._templates[side] for side in sides]

    def wait_until_ready(self, seats: Sequence[Seat]) -> TemplateReady:
        """Gives the word of a template that is unsafe to fork, or else of the first."""
        each = [template.wait_until_ready() for template in self.warm_up(seats)]
        return next((ready for ready in each if ready.hazard), each[0])

    def start(self, seats: Sequence[Seat]) -> list[RankProcess]:
        if self.wait_until_ready(seats).hazard is None:
            self._import_pending(seats)
        return super().start(_sides(seats))

    def stand_by(self, seats: Sequence[Seat]) -> Sequence[RankProcess]:
        templates = map(self._templates.get, set(_sides(seats)))
        if all(one and one.is_ready and not self._pending(one) for one in templates):
            return super().stand_by(_sides(seats))
        return ()

    def preload(self, imports: Imports) -> None:
        allowed = self._startup.preloads_packages
        self._learnt.update(
            (name, None) for name in imports.modules if allowed or is_torchs_own(name)
        )
        self._refuse(())
        self._varying |= imports.variables

    def finish(self, seconds: float) -> str | None:
        alive = [template for template in self._templates.values() if not template.has_failed()]
        for template in alive:
            template.begin_finishing()
        return next(filter(None, [one.wait_until_finished(seconds) for one in alive]), None)

    def close(self) -> None:
        while self._templates:
            self._templates.popitem()[1].close()
        super().close()

    def _fork(self, side: Seat) -> ForkedRank:
        return self._templates[side].fork(self._workspace.new_path("rank"))

    def _pending(self, template: Template) -> list[str]:
        is_done = template.offered.issuperset(self._learnt)
        return [] if is_done else [name for name in self._learnt if name not in template.offered]

    def _import_pending(self, seats: Sequence[Seat]) -> None:
        asked = {one: modules for one in self.warm_up(seats) if (modules := self._pending(one))}
        for template, modules in asked.items():
            self.drop_spares()
            template.begin_importing(modules, self._varying)
        for template, modules in asked.items():
            try:
                ready = template.wait_until_ready()
            except StartError:
                ready = None
            if ready and ready.hazard is None:
                self.variables_read |= ready.variables
                if ready.refused:
                    self._refuse([ready.refused])
                    # It has stopped there, so the rest are offered again.
                    template.offered.difference_update(modules)
                continue
            # They spoiled the template, though not its trial copy. Ranks import them themselves.
            self._refuse({name.partition(".")[0] for name in modules})
            # A hook that fails here fails again for the last template, which is reported.
            template.begin_finishing()
            template.wait_until_finished(REAP_SECONDS)
        if asked:
            self.wait_until_ready(seats)

    def _refuse(self, packages: Collection[str]) -> None:
        self._refused.update(packages)
        for name in [name for name in self._learnt if name.partition(".")[0] in self._refused]:
            del self._learnt[name]


def _sides(seats: Sequence[Seat]) -> list[Seat]:
    """By the parity of the one-bits, so that each dimension of a 2x2 mesh has both templates."""
    return [Seat(seat.number.bit_count() % 2 + seat.shift) for seat in seats]
