"""The probes that `c10d-test discover` runs.

A probe passes if the backend gives the right result or refuses cleanly. The probe records each use
that it saw work or saw refused, as capability names. A probe that builds on another operation
records nothing if that operation is missing or broken.
"""

import functools
import json
import re
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta

import pytest

from pytest_c10d import World
from pytest_c10d.backends.capabilities import DTYPES, REDUCE_OPS
from pytest_c10d.cli.suites import features, interfaces
from pytest_c10d.common.comm.kit.call import (
    DEFINED_ON,
    OPERATIONS,
    REDUCTIONS,
    RETURNING_WORK,
    Call,
)
from pytest_c10d.common.comm.kit.party import Party
from pytest_c10d.common.refusals import is_refusal

pytestmark = pytest.mark.ranks(2, timeout=15)

_USUAL_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8")
_NOT_A_REFUSAL = re.compile(
    r"timed?.?out\b(?!.*(support|implement))|connection (closed|reset|was)|broken pipe"
    r"|socket (unexpectedly )?closed|returned no handle",
    re.IGNORECASE,
)


class Prober:
    """A helper that tries uses of a backend, and notes which of them worked."""

    def __init__(self, world: World) -> None:
        self.party = Party(world)
        self.seen: dict[str, bool] = {}

    def attempt(self, names: tuple[str, ...], action: Callable[[], object]) -> bool:
        """Runs the action, notes the result under `names`, and tells whether the action worked.

        False means that every rank refused the action. An error on only some ranks is raised.
        """
        __tracebackhide__ = True
        error = self.party.refusal(action)
        self._note(names, error)
        return error is None

    def call(self, names: tuple[str, ...], call: Call) -> bool:
        """Makes the call, checks its result, and tells whether it worked, as `attempt` does."""
        __tracebackhide__ = True
        exchange = self.party.prepare(call)
        # A late peer exposes a call that returns too early.
        self.party.let_be_late(1, 0.03 if call.operation == "batch_isend_irecv" else 0)
        error = self.party.refusal(exchange.finish)
        if error is None:
            exchange.check()
        self._note(names, error)
        return error is None

    def working(self, operation: str, dtypes: tuple[str, ...] = _USUAL_DTYPES) -> Call:
        """Returns a call of the operation that works, or skips the probe if no dtype works.

        Reporting why the operation does not work is left to the operation's own probes.
        """
        __tracebackhide__ = True
        for call in (Call(operation, dtype) for dtype in dtypes):
            exchange = self.party.prepare(call)
            if self.party.refusal(exchange.finish) is None:
                try:
                    exchange.check()
                    is_right = True
                except AssertionError:
                    is_right = False
                if all(self.party.share("right" * is_right).values()):
                    return call
        pytest.skip(f"needs {operation}")

    def _note(self, names: tuple[str, ...], error: Exception | None) -> None:
        """Notes whether a use worked, and raises the error if it is not a refusal."""
        __tracebackhide__ = True
        # A timeout is a hang, and a lost peer is one rank's error, though every rank has raised.
        if error and (isinstance(error, TimeoutError) or _NOT_A_REFUSAL.search(str(error))):
            raise error
        self.seen["+".join(names)] = error is None


@pytest.fixture
def prober(world: World, record_property: Callable[[str, object], None]) -> Iterator[Prober]:
    """Provides a `Prober`, and afterwards records what it saw as the property "seen"."""
    prober = Prober(world)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield prober
    record_property("seen", json.dumps(prober.seen))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_dtype(prober: Prober, operation: str, dtype: str) -> None:
    names = (operation, dtype, "SUM") if operation in REDUCTIONS else (operation, dtype)
    prober.call(names, Call(operation, dtype, (1031,), root=1))


@pytest.mark.parametrize("reduce_op", [name for name in REDUCE_OPS if name != "SUM"])
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_reduce_op(prober: Prober, operation: str, reduce_op: str) -> None:
    control = prober.working(operation)
    for dtype in DEFINED_ON[reduce_op]:
        if not prober.call(
            (operation, reduce_op, dtype), control.but(dtype=dtype, reduce_op=reduce_op)
        ):
            # A refusal that ruins the group would make all that follows look refused.
            prober.party.check(control)


@pytest.mark.parametrize(
    "operation", ["all_gather", "all_to_all", "all_to_all_single", "reduce_scatter"]
)
def test_uneven(prober: Prober, operation: str) -> None:
    if operation == "all_gather":
        rows = ((2, 2), (3, 3))
    elif operation.startswith("all_to_all"):
        rows = ((1, 2), (3, 4))
    else:
        rows = ((2, 3), (2, 3))
    prober.call((operation, "uneven"), prober.working(operation).but(shape=(9,), rows=rows))


@pytest.mark.parametrize("operation", RETURNING_WORK)
def test_futures(prober: Prober, operation: str) -> None:
    exchange = prober.party.prepare(prober.working(operation).but(async_op=True))
    exchange.start()
    [work] = exchange.works
    exchange.wait()
    prober.attempt((operation, "futures"), work.get_future)


def test_wait_timeout(prober: Prober) -> None:
    """`Work.wait` accepts a timeout, or refuses it cleanly.

    The probe does not check that the timeout is obeyed: a backend that ignores it would hang, and a
    hang is not a refusal.
    """
    exchange = prober.party.prepare(prober.working("all_reduce").but(async_op=True))
    exchange.start()
    prober.attempt(("wait_timeout",), lambda: exchange.works[0].wait(timedelta(seconds=60)))
    exchange.wait()


@pytest.mark.ranks(timeout=60)
@pytest.mark.parametrize("feature", features.USES)
def test_feature(prober: Prober, world: World, feature: str) -> None:
    use = features.USES[feature]
    for needed in use.operations:
        operation, _, dtype = needed.partition("+")
        prober.working(operation, (dtype or "float32",))
    for name in use.features:
        if prober.party.refusal(functools.partial(features.USES[name].run, world)):
            pytest.skip(f"needs {name}")
    results: list[object] = []
    if prober.attempt(tuple(feature.split("+")), lambda: results.append(use.run(world))):
        assert results[0] == use.wanted, f"{feature} gave {results[0]}"


@pytest.mark.ranks(init=False, timeout=60, diagnose=False)
@pytest.mark.c10d_needs("all_reduce")
@pytest.mark.parametrize("feature", interfaces.USES)
def test_interface(prober: Prober, world: World, feature: str) -> None:
    error = prober.party.refusal(functools.partial(interfaces.USES[feature], world))
    if error and not is_refusal(error):
        raise error
    prober.seen[feature] = error is None
