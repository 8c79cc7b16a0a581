"""Faults that only a combination shows. The hand-written tests miss all of them."""

import threading
import weakref

import pytest
import torch
from c10d_reference import ReferenceGroup, describe

from pytest_c10d import RankFailure
from pytest_c10d.common import AbstractCommTest
from pytest_c10d.common.comm import generated
from pytest_c10d.common.comm.kit.scope import Scope
from pytest_c10d.common.comm.programs import drawing, running, shrinking

FAULTS = {}
ORDINARY = (torch.float32, torch.int64, torch.uint8, torch.float16)


def caught_by(size, seed):
    def mark(fault):
        FAULTS[fault] = size, seed
        test = f"test_generated_program[{size}-{seed}]"
        return pytest.mark.caught_by(AbstractCommTest, test)(fault)

    return mark


def spoil(tensor):
    tensor.data.view(-1)[-1:].view(torch.uint8).bitwise_xor_(0x41)


def before(work, method, action):
    """Keeps what another fault put there, and makes no cycle that would keep the work alive."""
    earlier, alive = vars(work).get(method), weakref.ref(work)

    def call(*args):
        action()
        return earlier(*args) if earlier else getattr(type(alive()), method)(alive(), *args)

    setattr(work, method, call)


class _Spoils(ReferenceGroup):
    """Damages the last element of a call's first output, if `trips` says so."""

    def submit(self, job, outputs, lane="collectives"):
        usable = [
            one for one in outputs if one.numel() and not one.is_sparse and one.is_contiguous()
        ]
        faults = [cls for cls in type(self).__mro__ if "trips" in vars(cls)]
        has_tripped = usable and [cls for cls in faults if cls.trips(self, usable[0])]

        def spoilt():
            sender = job()
            spoil(usable[0])
            return sender

        return super().submit(spoilt if has_tripped else job, outputs, lane)

    def swap(self, name, value):
        """What the last call left under this name."""
        last = vars(self).get(name)
        vars(self)[name] = value
        return last


@caught_by(2, 0)
class ShortTailOfTwoByteChunks(_Spoils):
    def trips(self, output):
        return output.element_size() == 2 and output.numel() in [2**n for n in range(6, 13)]


@caught_by(2, 0)
class OnlyThreeDimensionsOfOtherDtypes(_Spoils):
    def trips(self, output):
        return output.dim() > 4 and output.dtype != torch.float32


@caught_by(2, 0)
class MiddleSizesOnlyAdd(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(
            parts, "SUM" if 4000 < parts[0].numel() < 20000 and op in ("MIN", "MAX") else op
        )


@caught_by(2, 1)
class SplitsCountWords(ReferenceGroup):
    def all_to_all_single(self, output, source, out_rows, in_rows, opts):
        work = super().all_to_all_single(output, source, out_rows, in_rows, opts)
        if out_rows and output.numel() and output.element_size() < 4:
            work.wait()
            spoil(output)
        return work


@caught_by(3, 0)
class FarRootsOfRareDtypes(ReferenceGroup):
    def scatter(self, outputs, inputs, opts):
        work = super().scatter(outputs, inputs, opts)
        if opts.rootRank > 1 and outputs[0].numel() and outputs[0].dtype not in ORDINARY:
            work.wait()
            spoil(outputs[0])
        return work


@caught_by(2, 0)
class SubgroupsLackSmallIntegers(_Spoils):
    def trips(self, output):
        return self.getGroupName() != "0" and output.dtype in (torch.int8, torch.int16)


@caught_by(2, 0)
class OneScratchForCallsInFlight(ReferenceGroup):
    """The scratch is taken until the caller asks for the result, however soon the job ends."""

    taken_by = ()

    def submit(self, job, outputs, lane="collectives"):
        work = super().submit(job, outputs, lane)
        if outputs and outputs[0].numel() and outputs[0].dtype not in ORDINARY:
            if self.taken_by and outputs[0].dtype not in self.taken_by:
                work.wait()
                spoil(outputs[0])
            self.taken_by = {outputs[0].dtype}
            before(work, "wait", self.taken_by.clear)
            before(work, "get_future", self.taken_by.clear)
        return work


@caught_by(2, 0)
class ConvertersAreThreadLocal(_Spoils):
    def trips(self, output):
        return (
            threading.current_thread() is not threading.main_thread()
            and output.dtype not in ORDINARY
        )


@caught_by(2, 0)
class PlanIsCachedByLength(_Spoils):
    def trips(self, output):
        key = (output.numel(), output.dtype)
        last = self.swap("plan", (key, output.dim()))
        return output.numel() > 16 and last and last[0] == key and last[1] != output.dim()


@caught_by(2, 0)
class RegistrationOutlivesAResize(_Spoils):
    def trips(self, output):
        last = self.swap("registered", (weakref.ref(output), output.numel()))
        return last and last[0]() is output and last[1] != output.numel()


@caught_by(2, 0)
class RegistrationKeepsItsDtype(_Spoils):
    def trips(self, output):
        storage = output.untyped_storage()
        last = self.swap("typed", (weakref.ref(storage), output.dtype))
        return last and last[0]() is storage and last[1] != output.dtype


@caught_by(2, 0)
class BroadcastOfIntegersHoldsOnlyAnAddress(ReferenceGroup):
    def broadcast(self, tensors, opts):
        if tensors[0].is_floating_point():
            return super().broadcast(tensors, opts)
        work, given = (
            super().broadcast([one.detach() for one in tensors], opts),
            weakref.ref(tensors[0]),
        )

        def read():
            assert given() is not None, "used after it was freed"

        before(work, "wait", read)
        return work


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_it_shrinks_to_at_most_three_calls(run_ranks, fault):
    backend, (size, seed) = describe(fault.__name__.lower(), fault), FAULTS[fault]
    scope = Scope(backend)

    def fails(program):
        try:
            run_ranks(program.size, running.run, program.steps, backend=backend, timeout=20)
        except RankFailure:
            return True
        return False

    smaller = shrinking.shrink(drawing.draw(seed, size, generated.STEPS, scope), scope, fails)
    assert any(len(program.steps) <= 3 for program in smaller)


@pytest.mark.exhaustive
class TestHandWrittenTestsMissThemAll(AbstractCommTest):
    # These make their calls from a seed or a covering array.
    test_generated_program = test_repeated_with_one_change = None
    test_generated_programs_leave_nothing_behind = None
    test_pairs = test_pairs_with_uneven_pieces = test_pairs_with_coalescing = None
    test_pairs_with_layout = test_pairs_of_layout_and_world_size = None
    backend = describe("all_faults", type("AllFaults", tuple(FAULTS), {}))
