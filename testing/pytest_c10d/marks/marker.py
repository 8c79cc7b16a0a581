"""The `ranks` marker, and how a test's marks become the one `Case` that each of its items runs."""

import dataclasses
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, get_args

import pytest

from .._compat import pytest_api
from ..backends import registry
from ..backends.backend import Backend, is_environment, is_world_size
from ..errors import Misuse
from ..protocol.orders import Isolation
from ..protocol.rules import NCCL_RULES, Rule
from . import rules
from .options import SECONDS_WANTED, SETTINGS, Settings, is_seconds

CASE_PARAMETER = "_c10d_case"
_BACKEND_PARAMETER = "_c10d_backend"
RUN_RANKS = "run_ranks"
_DEFAULT_SIZES = (2,)


class RankKeywords(TypedDict, total=False):
    """The keywords of the `ranks` marker, which each method of `RunRanks` takes too.

    A keyword that is left out has the value of an outer marker, or else of the run's option.
    """

    backend: str | Backend | Sequence[str | Backend]
    """The backend, as a name or a `Backend`. The default is that of `--c10d-backend`.

    Given a list, a marker makes one test for each backend.
    """
    timeout: float
    """The deadline in seconds, for setup, call and teardown together.

    The default is 120. The time that ranks take to start does not count.
    """
    init: bool
    """Whether the runner makes the default group, as it does by default.

    `False` leaves making the group to the test.
    """
    isolation: Isolation
    """The level of isolation, which says what is new for each test.

    - `"process"`: the ranks' processes. This is the default for `MultiProcessTestCase` and for
      tests with torchrun's variables, and the only level of `run_ranks`.
    - `"group"`: the process group. This is the default for all other tests.
    - `"none"`: nothing.
    """
    env: Mapping[str, str]
    """Environment variables for the ranks. The values of several markers are merged."""
    diagnose: bool
    """Whether deadlocks and mismatched collectives are looked for, as they are by default."""
    torchrun_env: bool
    """Whether the ranks get torchrun's variables, such as `RANK` and `MASTER_PORT`.

    The default is that of `--c10d-torchrun-env`.
    """
    nodes: int
    """The number of pretend machines that the ranks are on. It implies `torchrun_env`.

    The number must divide the world size.
    """
    rules: str | Sequence[str]
    """The rules to hold the ranks to. By default they are off.

    `"nccl"` holds a CPU test to NCCL's rules, `"training"` looks for silent bugs in training, and
    `"replicas"` only checks that replicas stay equal. A minus takes one rule away, as in `"nccl
    -tags"`, and `"off"` takes all away.
    """
    shake: bool
    """Whether a test that has passed runs again, with late ranks, other clocks and other seeds.

    The default is that of `--c10d-shake`.
    """
    pretend_gpus: bool
    """Whether the ranks see CUDA and NCCL, while their tensors stay on the CPU.

    The default is that of `--c10d-pretend-gpus`.
    """


_KEYWORDS = tuple(RankKeywords.__annotations__)
DESCRIPTION = (
    f"ranks(*sizes, {', '.join(f'{name}=' for name in _KEYWORDS)}): "
    "run the test on each of these numbers of torch.distributed ranks"
)


@dataclass(frozen=True)
class Case:
    """One test on one backend at one world size, with the values of its `RankKeywords`."""

    backend: Backend
    size: int
    timeout: float | None = None
    init: bool = True
    isolation: Isolation | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    diagnose: bool | None = None
    torchrun_env: bool = False
    nodes: int | None = None
    rules: frozenset[Rule] | None = None
    shake: bool | None = None
    pretend_gpus: bool | None = None
    """Whether the ranks have pretend GPUs.

    It is None for an adopted test, whose ranks have the GPUs that pytest's own process has.
    """

    @property
    def label(self) -> str:
        """The case's part of the test's id, such as "gloo-2"."""
        return f"{self.backend.name}-{self.size}"

    def __repr__(self) -> str:
        return self.label


class RankedClass:
    """The base of unittest classes whose tests run on ranks, with the attributes they may set."""

    world_size: int = 2
    """The number of ranks, which is 2 by default."""
    backend: Backend | str | None = None
    """The backend of the default group. With None, the default, the test makes its own group."""


DRIVEN_BY_A_PLUGIN = pytest.StashKey[bool]()
"""A flag, set at collection, on a test that has no marker but will ask for ranks as it runs."""


def is_ranked(item: pytest.Item) -> bool:
    """Tells whether a test itself runs on ranks, by its `ranks` marker or by its class."""
    return is_testcase(item) or item.get_closest_marker("ranks") is not None


def uses_ranks(item: pytest.Item) -> bool:
    """Tells whether a test runs on ranks, or will start ranks as it runs."""
    asks_later = DRIVEN_BY_A_PLUGIN in item.stash or RUN_RANKS in getattr(item, "fixturenames", ())
    return asks_later or is_ranked(item)


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Makes a test of a function for each case of its `ranks` marker.

    An unmarked function that uses `run_ranks` gets a test for each of the run's backends, if there
    are several.
    """
    if metafunc.definition.get_closest_marker("ranks") is None:
        backends = metafunc.config.stash[SETTINGS].backends
        if RUN_RANKS in metafunc.fixturenames and len(backends) > 1:
            metafunc.fixturenames.append(_BACKEND_PARAMETER)
            metafunc.parametrize(_BACKEND_PARAMETER, backends)
        return
    defaults = _class_defaults(metafunc.cls)
    marks = _closest_first(metafunc.definition, defaults)
    try:
        cases = _cases(marks, defaults, metafunc.config.stash[SETTINGS])
    except Misuse:
        # `case_of` raises the error again for this test alone, so the rest of the file still runs.
        return
    metafunc.fixturenames.append(CASE_PARAMETER)
    metafunc.parametrize(CASE_PARAMETER, cases, ids=[case.label for case in cases])


def follow_parameter_marks(metafunc: pytest.Metafunc) -> None:
    """Gives each parameter that has a `ranks` mark of its own the cases of that mark."""
    calls = pytest_api.planned_calls(metafunc)
    if not any(mark.name == "ranks" for call in calls for mark in call.marks):
        return
    defaults = _class_defaults(metafunc.cls)
    outer = _closest_first(metafunc.definition, defaults)
    planned = []
    for call in calls:
        own = [mark for mark in call.marks if mark.name == "ranks"]
        try:
            cases = _cases([*own, *outer], defaults, metafunc.config.stash[SETTINGS]) if own else []
        except Misuse:
            cases = []
        if cases:
            planned += [pytest_api.with_parameter(call, CASE_PARAMETER, one) for one in cases]
        else:
            planned.append(call)
    # A marked parameter has got the same cases once for each of the function's own cases.
    # Keying the calls by id drops those repeats.
    by_world: dict[str, dict[str, Any]] = {}
    for call in planned:
        by_world.setdefault(str(call.params.get(CASE_PARAMETER)), {})[call.id] = call
    # The tests run world by world, as they do without such marks, so ranks can keep their group.
    calls[:] = [call for some in by_world.values() for call in some.values()]


def case_of(item: pytest.Item) -> Case:
    """Returns the case that a test runs, taking into account marks added after parametrization."""
    if not isinstance(item, pytest.Function):
        raise Misuse("the ranks marker works on test functions only")
    defaults = _testcase_defaults(item) if is_testcase(item) else _class_defaults(item.cls)
    cases = _cases(_closest_first(item, defaults), defaults, item.config.stash[SETTINGS])
    chosen = _parameter(item, CASE_PARAMETER)
    if isinstance(chosen, Case):
        cases = [one for one in cases if (one.backend, one.size) == (chosen.backend, chosen.size)]
        if not cases:
            raise Misuse(
                f"a ranks mark that was added after collection rules out {chosen.label}; "
                "put sizes and backends on the function or on its parameters"
            )
    if len(cases) > 1:
        raise Misuse(
            "this test cannot be parametrized, so it takes one size and one backend; "
            f"it has {', '.join(case.label for case in cases)}"
        )
    return cases[0]


def case_of_call(item: pytest.Item, size: object, keywords: Mapping[str, Any]) -> Case:
    """Returns the case that an unmarked test asks for as it runs.

    `size` and `keywords` mean what they mean in the `ranks` marker.
    """
    chosen = _parameter(item, _BACKEND_PARAMETER)
    settings = item.config.stash[SETTINGS]
    mark = pytest.mark.ranks.with_args(size, **keywords).mark
    case, *others = _cases([mark], {"backend": chosen or settings.backends[0]}, settings)
    if others:
        raise Misuse("one call takes one backend; parametrize the test to use several")
    if case.isolation not in (None, "process"):
        raise Misuse(f"isolation is {case.isolation!r}, but each call gets fresh processes")
    return dataclasses.replace(case, isolation="process")


def pretends(case: Case | None, settings: Settings) -> bool:
    """Tells whether a test has pretend GPUs. `case` is None for a test that has no ranks."""
    own = case.pretend_gpus if case else None
    return settings.pretend_gpus if own is None else own


def size_of(item: pytest.Item) -> int:
    """Returns the world size that a test was parametrized with, or 0."""
    chosen = _parameter(item, CASE_PARAMETER)
    return chosen.size if chosen else 0


def backend_of(item: pytest.Function) -> Backend | None:
    """Returns the backend of a ranked test, or None if it is not ranked or its marks are wrong."""
    chosen = _parameter(item, CASE_PARAMETER)
    try:
        if isinstance(chosen, Case):
            return chosen.backend
        return case_of(item).backend if is_ranked(item) else None
    except Misuse:
        return None


def _parameter(item: pytest.Item, name: str) -> Any:
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def _closest_first(item: pytest.Function, defaults: dict[str, Any]) -> list[pytest.Mark]:
    """Returns a test's `ranks` marks, starting with the mark that is closest to the test."""
    # pytest lists a parameter's mark after the function's own, yet it is the closer of the two.
    marks = list(item.callspec.marks) if hasattr(item, "callspec") else []
    for node in reversed(item.listchain()):
        is_class = isinstance(node, pytest.Class)
        marks += _derived_first(node, defaults) if is_class else node.own_markers
    return [mark for mark in marks if mark.name == "ranks"]


def _derived_first(node: Any, defaults: dict[str, Any]) -> list[pytest.Mark]:
    """Returns the marks of a class, with a subclass's marks before those of its bases.

    pytest lists them the other way round.
    """
    marks: list[pytest.Mark] = []
    attributes: set[str] = set()
    for cls in node.cls.__mro__:
        own = vars(cls).get("pytestmark", [])
        for entry in own if isinstance(own, (list, tuple)) else [own]:
            mark: Any = getattr(entry, "mark", entry)
            # A subclass's attributes are closer than its bases' marks.
            if "backend" in attributes and "backend" in mark.kwargs and mark.name == "ranks":
                marks.append(pytest.mark.ranks(backend=defaults.get("backend")).mark)
            if "world_size" in attributes and mark.args and mark.name == "ranks":
                marks.append(pytest.mark.ranks(*defaults.get("sizes", ())).mark)
            marks.append(mark)
        if cls is not RankedClass:
            attributes.update(name for name in ("backend", "world_size") if vars(cls).get(name))
    return [*marks, *(mark for mark in node.own_markers if all(mark is not m for m in marks))]


def is_testcase(item: pytest.Item) -> bool:
    """Tells whether a test is a method of a `RankedClass`, such as a `MultiProcessTestCase`."""
    cls = getattr(item, "cls", None)
    return isinstance(cls, type) and issubclass(cls, RankedClass)


def _class_defaults(cls: type | None) -> dict[str, Any]:
    """Returns the marker's defaults that a plain test class sets with its `backend` attribute."""
    backend = getattr(cls, "backend", None)
    return {"backend": backend} if isinstance(backend, (Backend, str)) else {}


def _testcase_defaults(item: pytest.Function) -> dict[str, Any]:
    """Returns the marker's defaults that a `RankedClass` sets with `world_size` and `backend`.

    If no backend is named, the test makes its own group.
    """
    try:
        size = item.instance.world_size
        backend = item.instance.backend
    except Exception as error:
        raise Misuse(f"reading world_size and backend raised {error!r}") from None
    if backend is not None:
        return {"sizes": (size,), "backend": backend}
    if any("backend" in mark.kwargs for mark in item.iter_markers("ranks")):
        return {"sizes": (size,)}
    return {"sizes": (size,), "backend": item.config.stash[SETTINGS].backends[0], "init": False}


def _cases(marks: list[pytest.Mark], defaults: dict[str, Any], settings: Settings) -> list[Case]:
    """Returns a case for each backend and size that the marks ask for.

    The marks are given closest first. The closest value of each keyword wins, except that the
    values of `env` are merged, and each value of `rules` changes the rules of the outer marks.
    """
    values = dict(defaults)
    env: dict[str, str] = {}
    chosen = settings.rules
    asked = (mark.kwargs.get("pretend_gpus") for mark in marks)
    values["pretend_gpus"] = next((one for one in asked if one is not None), settings.pretend_gpus)
    if values["pretend_gpus"] != settings.pretend_gpus:
        others = (chosen or frozenset()) - NCCL_RULES
        chosen = (others | NCCL_RULES) if values["pretend_gpus"] else others
    for mark in reversed(marks):
        _check_keywords(mark.kwargs)
        values |= {name: value for name, value in mark.kwargs.items() if value is not None}
        env |= values.pop("env", {})
        chosen = rules.choose(values.pop("rules", ()), chosen)
        if mark.args:
            values["sizes"] = mark.args
    if "isolation" in values:
        values["isolation"] = values["isolation"].lower()
    sizes = values.pop("sizes", _DEFAULT_SIZES)
    _check_sizes(sizes, settings.max_ranks)
    if "nodes" in values:
        _check_nodes(values, sizes)
    values.setdefault("torchrun_env", settings.torchrun_env or "nodes" in values)
    cases = [
        Case(backend, size, rules=chosen, **values)
        for backend in _backends(values.pop("backend", None), settings)
        for size in dict.fromkeys(sizes)
    ]
    return [dataclasses.replace(case, env={**case.backend.env, **env}) for case in cases]


def _backends(named: object, settings: Settings) -> Iterable[Backend]:
    if named is None:
        return dict.fromkeys(map(settings.describe, settings.backends))
    several: Sequence[Any] = named if isinstance(named, (list, tuple)) else [named]
    if not several or not all(isinstance(one, (Backend, str)) for one in several):
        raise Misuse(f"backend is {named!r}; give a name, a Backend, or a list of them")
    names = (registry.split(one) if isinstance(one, str) else [one] for one in several)
    return dict.fromkeys(_described(one, settings) for listed in names for one in listed)


def _described(backend: Backend | str, settings: Settings) -> Backend:
    """Returns the `Backend` for a name, with the run's setup hooks if an option names it too."""
    if isinstance(backend, Backend):
        return backend
    chosen_by_option = backend.lower() in map(str.lower, settings.backends)
    return settings.describe(backend) if chosen_by_option else registry.resolve(backend)


def _check_sizes(sizes: Iterable[Any], limit: int) -> None:
    for size in sizes:
        if not is_world_size(size):
            raise Misuse(f"a world size must be a whole number from 1 to {limit}; got {size!r}")
        if size > limit:
            raise Misuse(f"{size} ranks are over the limit of {limit}; --c10d-max-ranks raises it")


def _check_nodes(values: Mapping[str, Any], sizes: Iterable[int]) -> None:
    nodes = values["nodes"]
    if not is_world_size(nodes):
        raise Misuse(f"nodes is {reprlib.repr(nodes)}; give a whole number from 1 up")
    if values.get("torchrun_env") is False:
        raise Misuse("nodes needs torchrun's variables, which torchrun_env=False withholds")
    for size in sizes:
        if size % nodes:
            raise Misuse(f"nodes={nodes} does not divide {size} ranks evenly")


def _check_keywords(given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in _KEYWORDS:
            raise Misuse(f"ranks() has no keyword {name!r}; choose from {', '.join(_KEYWORDS)}")
    timeout = given.get("timeout")
    isolation = given.get("isolation")
    env = given.get("env")
    if timeout is not None and not is_seconds(timeout):
        raise Misuse(f"timeout is {reprlib.repr(timeout)}; {SECONDS_WANTED}")
    if isolation is not None and str(isolation).lower() not in get_args(Isolation):
        raise Misuse(f"isolation is {isolation!r}; choose from {', '.join(get_args(Isolation))}")
    if env is not None and not is_environment(env):
        raise Misuse(f"env is {env!r}; give a mapping of text to text")
    for name in ("init", "diagnose", "torchrun_env", "shake", "pretend_gpus"):
        if not isinstance(given.get(name, True), bool):
            raise Misuse(f"{name} is {given[name]!r}; choose from True, False")
