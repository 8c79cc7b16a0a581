"""The plugin's command-line options, and the matching keys of the ini file."""

import functools
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, cast, get_args

import pytest

from .._compat import pytest_api
from ..backends import registry
from ..backends.backend import Backend
from ..errors import Misuse
from ..protocol.orders import Isolation
from ..protocol.rules import NCCL_RULES, Rule
from ..protocol.text import cut
from ..protocol.variation import Variation
from ..protocol.variation import parse as parse_variation
from . import rules

Start = Literal["auto", "fork", "spawn"]

DEFAULT_TIMEOUT = 120.0
SECONDS_WANTED = "give a number of seconds above 0, from 0.001 to 1e19"
_FEWEST_SECONDS = 0.001
# This leaves room for sys.maxsize, by which people mean "no limit".
_MOST_SECONDS = 1e19
_LONGEST_WAIT = 1e6
"""The cap on the start timeout, in seconds. A socket's timeout cannot be much longer."""
_MOST_RANKS = 10**9
_LARGEST_SEED = 2**128
_ON = ("on", "true", "yes", "1")
_OFF = ("off", "false", "no", "0")

_T = TypeVar("_T")

_REPEATABLE = {
    "backend": ("NAME", "backend for tests that name none; a list, or repeatable (default: gloo)"),
    "require": (
        "NAME[=DEVICES]",
        "fail, instead of skipping, when this backend or its devices are missing; repeatable",
    ),
    "setup": (
        "MODULE[:FUNC]",
        "import or call this in each rank, to register --c10d-backend; repeatable",
    ),
    "rules": (
        "nccl|training|replicas|off",
        "hold CPU tests to NCCL's rules, look for silent bugs of training, or only check that "
        "replicas stay equal; "
        "'nccl,-tags' allows one; repeatable (default: off)",
    ),
    "preload": ("PACKAGE", "import this ahead, so that fresh ranks need not; repeatable"),
    "report": ("FILE", "write a report, as .json, .html, .md or .xml; repeatable"),
}
_SINGLE = {
    "start": ("auto|fork|spawn", "how a rank's process is made (default: auto)"),
    "isolation": (
        "process|group|none",
        "what is new for each test (default: group)",
    ),
    "timeout": ("SECONDS", f"a ranked test's deadline (default: {DEFAULT_TIMEOUT:g})"),
    "diagnose": ("on|off", "look for deadlocks and mismatched collectives (default: on)"),
    "start-timeout": ("SECONDS", "how long a rank may take to start and collect (default: 300)"),
    "max-ranks": ("N", "refuse tests with more ranks than this (default: 128)"),
    "variation": ("NAME", "run under this one of the variations of --c10d-shake"),
    "seed": ("N", "seed of the ranks' random numbers (default: 0, or pytest-randomly's)"),
}
_FLAGS = {
    "adopt": "take over the ranks of mp.spawn and torch's test classes, and watch all others",
    "pretend-gpus": "run code that is written for CUDA and NCCL on the CPU, under NCCL's rules",
    "shake": "run each passing test again, with late ranks, other clocks and other seeds",
    "share-gpu": "let several ranks share a GPU when there are too few",
    "torchrun-env": "give ranks the variables that torchrun would, unless a test's marker says no",
}


@dataclass(frozen=True)
class Settings:
    """The run's options, parsed."""

    backends: tuple[str, ...]
    """The backends for tests that name none."""
    typed_backends: tuple[str, ...]
    """The backends named on the command line. Unlike the ini file's, they must be able to run."""
    required: dict[str, int | None]
    """Required backends, each with the number of devices promised, if one was given."""
    setup: str | None
    """The setup hooks, with commas between them."""
    preload: tuple[str, ...]
    start: Start
    isolation: Isolation | None
    timeout: float | None
    diagnose: bool
    rules: frozenset[Rule] | None
    start_timeout: float
    max_ranks: int
    seed: int | None
    adopt: bool
    pretend_gpus: bool
    shake: bool
    variation: Variation | None
    share_gpu: bool
    torchrun_env: bool
    device: str | None = None
    """A type of device that replaces that of each of `backends`. Only `c10d-test` sets it."""

    def describe(self, backend: str) -> Backend:
        """Returns the `Backend` that an option has named, with the run's setup hooks and device."""
        return registry.resolve(backend, self.setup, self.device)

    @property
    def initial_start(self) -> tuple[str, str]:
        """The way in which ranks start, "fork" or "spawn", and the reason for it.

        A preloaded package may still turn out to rule out fork.
        """
        if self.start != "auto":
            return self.start, "chosen by --c10d-start"
        if sys.platform == "linux":
            return "fork", "safe on Linux"
        can_fork = hasattr(os, "fork")
        return "spawn", "fork is unsafe here" if can_fork else "this platform has no fork"


SETTINGS = pytest.StashKey[Settings]()


def add(parser: pytest.Parser) -> None:
    """Adds every option to pytest's parser, with its key for the ini file."""
    group = parser.getgroup("c10d", "tests on several torch.distributed ranks")
    for name, (metavar, text) in _REPEATABLE.items():
        group.addoption(f"--c10d-{name}", action="append", metavar=metavar, help=text)
        parser.addini(_key(name), text, type="args")
    for name, (metavar, text) in _SINGLE.items():
        group.addoption(f"--c10d-{name}", metavar=metavar, help=text)
        parser.addini(_key(name), text)
    for name, text in _FLAGS.items():
        group.addoption(f"--c10d-{name}", action="store_true", default=None, help=text)
        parser.addini(_key(name), text, type="bool", default=False)


def listed() -> list[tuple[str, str | None, str]]:
    """Returns each option's flag, the name of its value if it takes one, and its help."""
    valued = [(f"--c10d-{name}", *rest) for name, rest in (_REPEATABLE | _SINGLE).items()]
    return [*valued, *((f"--c10d-{name}", None, text) for name, text in _FLAGS.items())]


def read(config: pytest.Config) -> Settings:
    """Parses the run's options. Raises `pytest.UsageError` for a value that is wrong."""

    def one(name: str, parse: Callable[[str], _T]) -> _T | None:
        texts = given(config, name)
        return _parse(name, " ".join(texts), parse) if any(texts) else None

    def several(name: str, parse: Callable[[str], _T]) -> list[_T]:
        texts = given(config, name)
        listed = _parse(name, " ".join(texts), registry.split) if texts else []
        return [_parse(name, text, parse) for text in listed]

    backends = tuple(several("backend", str))
    pretend_gpus = bool(one("pretend-gpus", _switch))
    if pretend_gpus and any(given(config, "require")):
        raise pytest.UsageError(
            "--c10d-require promises a real backend, so it cannot go with --c10d-pretend-gpus"
        )
    return Settings(
        backends=backends or ("gloo",),
        typed_backends=backends if config.getoption(_key("backend")) else (),
        required=dict(several("require", _promise)),
        setup=one("setup", registry.join_setups),
        preload=_packages(config),
        start=cast(Start, one("start", _start) or "auto"),
        isolation=cast("Isolation | None", one("isolation", _choice(Isolation))),
        timeout=one("timeout", _seconds),
        diagnose=one("diagnose", _switch) is not False,
        rules=_rules(config, NCCL_RULES if pretend_gpus else None),
        start_timeout=min(one("start-timeout", _seconds) or 300.0, _LONGEST_WAIT),
        max_ranks=one("max-ranks", _whole_number(1, _MOST_RANKS)) or 128,
        seed=one("seed", _whole_number(0, _LARGEST_SEED)),
        adopt=bool(one("adopt", _switch)),
        pretend_gpus=pretend_gpus,
        shake=bool(one("shake", _switch)),
        variation=one("variation", parse_variation),
        share_gpu=bool(one("share-gpu", _switch)),
        torchrun_env=bool(one("torchrun-env", _switch)),
    )


def given(config: pytest.Config, name: str) -> list[str]:
    """Returns an option's values as text, from the command line or else from the ini file."""
    value = config.getoption(_key(name))
    return _from_the_ini(config, name) if value is None else _as_texts(value)


def asks_early_for(config: pytest.Config, flag: str) -> bool:
    """Tells whether a flag is on, before the conftests load and the options are fully parsed."""
    typed = getattr(config.known_args_namespace, _key(flag), None)
    return bool(typed) or " ".join(_from_the_ini(config, flag)).strip().lower() in _ON


def _from_the_ini(config: pytest.Config, name: str) -> list[str]:
    try:
        return _as_texts(config.getini(_key(name)))
    except (TypeError, ValueError, pytest.UsageError):
        return _as_texts(pytest_api.raw_ini_value(config, _key(name)))


def _as_texts(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else [str(value)]


def _rules(config: pytest.Config, chosen: frozenset[Rule] | None) -> frozenset[Rule] | None:
    """Returns the run's rules: `chosen`, changed by the ini file and then by the command line.

    Each value changes the rules so far, so "-tags" on the command line leaves the ini file's other
    rules on.
    """
    typed = config.getoption(_key("rules")) or ()
    for text in (" ".join(_from_the_ini(config, "rules")), *typed):
        chosen = _parse("rules", text, functools.partial(rules.choose, so_far=chosen))
    return chosen


def _packages(config: pytest.Config) -> tuple[str, ...]:
    names = " ".join(given(config, "preload")).replace(",", " ").split()
    return tuple(_parse("preload", name, _module_name) for name in names)


def _module_name(text: str) -> str:
    if not all(map(str.isidentifier, text.split("."))):
        raise ValueError("give the name by which it is imported, such as torch._dynamo")
    return text


def is_seconds(value: object) -> bool:
    """Tells whether a value is a number of seconds that can serve as a timeout."""
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    return is_number and _FEWEST_SECONDS <= cast(float, value) <= _MOST_SECONDS


def _key(name: str) -> str:
    return f"c10d_{name.replace('-', '_')}"


def _parse(name: str, text: str, parse: Callable[[str], _T]) -> _T:
    try:
        return parse(text.strip())
    except (ValueError, Misuse) as error:
        shown = repr(cut(text, 200))
        raise pytest.UsageError(f"--c10d-{name} ({_key(name)}) is {shown}; {error}") from None


def _choice(choices: object) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in get_args(choices):
            raise ValueError(f"choose from {', '.join(get_args(choices))}")
        return text.lower()

    return parse


def _start(text: str) -> str:
    if text.lower() == "fork" and not hasattr(os, "fork"):
        raise ValueError("this platform has no fork; choose from auto, spawn")
    return _choice(Start)(text)


def _switch(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError("choose from on, off")
    return text.lower() in _ON


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 100 and least <= int(text) <= most):
            raise ValueError(f"give a whole number from {least} up, and at most {most:,}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not is_seconds(seconds):
        raise ValueError(SECONDS_WANTED)
    return seconds


def _promise(text: str) -> tuple[str, int | None]:
    """Parses the NAME[=DEVICES] of `--c10d-require`."""
    name, separator, devices = text.partition("=")
    count = _whole_number(1, _MOST_RANKS)(devices.strip()) if separator else None
    return name.strip(), count


def seed_of(config: pytest.Config) -> int:
    """Returns the run's seed: that of `--c10d-seed`, or else pytest-randomly's, or else 0."""
    chosen = config.stash[SETTINGS].seed
    if chosen is not None:
        return chosen
    shuffled = getattr(config.option, "randomly_seed", None)
    return shuffled if isinstance(shuffled, int) else 0


def chosen_options(config: pytest.Config) -> tuple[tuple[str, object], ...]:
    """Returns the names and values of the options that were drawn at random as the run started."""
    shuffled = getattr(config.option, "randomly_seed", None)
    return (("randomly_seed", shuffled),) if isinstance(shuffled, int) else ()
