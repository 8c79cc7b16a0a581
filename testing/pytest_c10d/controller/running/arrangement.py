"""Prepares one launch, of ranks or of a script, and afterwards reports on it and frees it."""

import zlib
from collections.abc import Sequence

import pytest

from ...diagnosis import wording
from ...diagnosis.watch import Watch
from ...early.writes import SANDBOX
from ...marks.body import Body
from ...marks.marker import Case, is_testcase, pretends
from ...marks.options import DEFAULT_TIMEOUT, SETTINGS, seed_of
from ...protocol.orders import Isolation, Job
from ...protocol.pretence import GPUS_OF_A_WHOLE_MACHINE
from ...protocol.remarks import Gap
from ...protocol.rules import NCCL_RULES
from ...verdict.events import Plan
from ..admission import requirements
from ..gpus.placement import Placement, place
from ..processes.jobs import Jobs
from ..processes.pools import Pools
from ..shaking.attempt import attempt_for
from ..telling import reporting
from . import kept_ranks


class Arrangement:
    """A launch's plan, seeds, variables and devices. The constructor may wait for devices."""

    def __init__(self, item: pytest.Function, pools: Pools, case: Case, body: Body) -> None:
        self._item = item
        self._pools = pools
        self._pretends = pretends(case, item.config.stash[SETTINGS])
        self._case = case = _with_its_pretend_gpus(item, case, body)
        self._warnings_given: set[object] = set()
        is_folder_gone = not pools.workspace.folder.is_dir()
        kept_ranks.retire(item, pools, everything=is_folder_gone)
        if is_folder_gone:
            pools.start_afresh()
        launch = pools.launches.next(body.test[1])
        if body.is_compared:
            launch = launch._replace(number=0)
        seed = zlib.crc32(f"{seed_of(item.config)} {launch.name}".encode(errors="replace"))
        rules = (case.rules or frozenset()) - (NCCL_RULES if self._why_no_rules() else frozenset())
        self.plan = plan = _plan(item, case, body)
        job = Job(
            body, case.size, seed, plan.timeout, plan.is_traced, rules, pools.console.debugging
        )
        self.attempt = None
        # A fixture that outlives the test is not run again with it.
        if launch.owner == body.test[1]:
            self.attempt = attempt_for(item, case, is_under_torchrun=bool(pools.leader))
        if self.attempt:
            self.plan, job = self.attempt.vary(plan, job, pools.workspace.new_path("shake"))
        self._placement = self._place()
        self.jobs = Jobs(job, case, self._placement, pools.workspace, pools.leader)
        if self.attempt and body.scope == "part of the call":
            self.jobs.variables.setdefault(SANDBOX, self.attempt.sandbox_in(pools.workspace))
        self.jobs.give_seats(
            self.plan.isolation, launch.number, pools.early_variables, pools.selection
        )

    def warn(self, watch: Watch) -> list[str]:
        """Issues the diagnosis's new warnings, and returns those that filters have made errors."""
        errors = reporting.warn_of_harms(watch)
        if not self.plan.is_diagnosed:
            return errors
        for key, (send, receive) in watch.log.oversized.items():
            if key not in self._warnings_given:
                self._warnings_given.add(key)
                errors += reporting.warn(wording.oversized(send, receive), receive.call.line)
        return errors

    def release(self, gaps: Sequence[Gap] | None, *, has_left: bool) -> None:
        """Frees the launch's stores, dismissed ranks and devices.

        `gaps` lists what the checks could not look at. It is None if the launch never had ranks.
        `has_left` says whether the ranks have left their group.
        """
        self.jobs.close(has_left=has_left)
        if gaps is not None:
            reach = (self._why_no_rules(), list(gaps))
            self._item.stash.setdefault(reporting.REACH, []).append(reach)
        # The ranks must be gone before the lease ends, since its next holder needs their memory.
        self._pools.reap()
        if self._placement.lease:
            self._placement.lease.release()

    def _place(self) -> Placement:
        item = self._item
        case = self._case
        settings = self._item.config.stash[SETTINGS]
        if leader := self._pools.leader:
            return Placement(leader.cluster.local_ranks(case.size))
        if self._pretends:
            each = case.size // (case.nodes or 1)
            return Placement(tuple(slot % each for slot in case.backend.device_slots(case.size)))
        gpus = requirements.gated_gpus(item)
        say = self._pools.console.say
        placement = place(case, gpus, settings.share_gpu, item.nodeid, say)
        if placement.uncounted:
            lack = requirements.SkipReason("", case.backend, placement.uncounted)
            placement.is_required = bool(requirements.refusal_to_skip(lack, settings))
        return placement

    def _why_no_rules(self) -> str:
        """Returns why NCCL's rules do not apply to the test, or an empty string if they do."""
        if NCCL_RULES.isdisjoint(self._case.rules or ()):
            return "it turns the rules off"
        is_on_the_cpu = self._case.backend.device == "cpu" or self._pretends
        return "" if is_on_the_cpu else reporting.HAS_OWN_RULES


def _with_its_pretend_gpus(item: pytest.Item, case: Case, body: Body) -> Case:
    """Returns the case with its pretend GPUs turned on or off, if the test or the run has any."""
    if case.pretend_gpus is None or not (
        case.pretend_gpus or item.config.stash[SETTINGS].pretend_gpus
    ):
        return case
    from .. import pretending

    may_start_ranks = body.is_a_script and case.size == 1 and not body.recording
    gpus = GPUS_OF_A_WHOLE_MACHINE if may_start_ranks else case.size // (case.nodes or 1)
    return pretending.of(item.config).give(item, case, max(gpus, requirements.gated_gpus(item)))


def _plan(item: pytest.Function, case: Case, body: Body) -> Plan:
    """Builds the state machine's `Plan` from the test's marks, its body and the run's options."""
    settings = item.config.stash[SETTINGS]
    backends = case.backend.torch_backends
    expected = reporting.expected_of(item, case.backend)
    if body.scope == "part of the call":
        # A known failure describes a whole test, so one launch of several need not show it.
        expected = expected._replace(known=())
    # The marker turns the checks off; only the option also spares the cost of the trace.
    is_diagnosed = settings.diagnose if case.diagnose is None else case.diagnose
    is_traced = settings.diagnose or is_diagnosed or bool(case.rules or body.recording)
    limits = (case.timeout or settings.timeout or DEFAULT_TIMEOUT, settings.start_timeout)
    # A known failure gets fresh ranks. It would end the kept ranks, and so lose all that they have
    # imported and set up.
    isolation = "process" if expected.known else _isolation(item, case)
    plan = Plan(case.size, *limits, expected, isolation, body.exits, is_traced, is_diagnosed)
    # A call that gloo refuses leaves its group usable.
    if body.session or backends == ("gloo",):
        return plan
    return plan._replace(refusal_spoils="destroying" if "nccl" in backends else "reuse")


def _isolation(item: pytest.Function, case: Case) -> Isolation:
    """Returns the isolation that the marker asks for, or else the option's, or else the default."""
    # Libraries remember for good what a launcher has told them.
    is_fresh = case.torchrun_env or is_testcase(item)
    default: Isolation = "process" if is_fresh else "group"
    isolation = case.isolation or item.config.stash[SETTINGS].isolation or default
    return "group" if isolation == "none" and not case.init else isolation
