"""Command-line options and their ini twins."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast, get_args

import pytest

Start = Literal["auto", "fork", "spawn"]
Isolation = Literal["process", "group", "none"]

DEFAULT_TIMEOUT = 120.0

_T = TypeVar("_T")

_REPEATABLE = {
    "backend": ("NAME", "backend for tests that name none; repeatable (default: gloo)"),
    "require": (
        "NAME[=DEVICES]",
        "fail, instead of skipping, when this backend or its devices are missing; repeatable",
    ),
}
_SINGLE = {
    "setup": ("MODULE[:FUNC]", "import or call this in each rank, to register --c10d-backend"),
    "start": ("auto|fork|spawn", "how a rank's process is made (default: auto)"),
    "isolation": (
        "process|group|none",
        "what is new for each test (default: process with fork, group with spawn)",
    ),
    "timeout": ("SECONDS", f"a ranked test's deadline (default: {DEFAULT_TIMEOUT:g})"),
    "diagnose": ("on|off", "look for deadlocks and mismatched collectives (default: on)"),
    "start-timeout": ("SECONDS", "how long a rank may take to start and collect (default: 300)"),
    "max-ranks": ("N", "refuse tests with more ranks than this (default: 128)"),
    "seed": ("N", "seed of the ranks' random numbers (default: 0, or pytest-randomly's)"),
}
_FLAGS = {
    "adopt": "run subclasses of torch's own MultiProcessTestCase on this runner",
    "share-gpu": "let several ranks share a GPU when there are too few",
}


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...]
    required: dict[str, int | None]
    """Required backends, each with the number of devices promised, if one was given."""
    setup: str | None
    start: Start
    isolation: Isolation | None
    timeout: float | None
    diagnose: bool
    start_timeout: float
    max_ranks: int
    seed: int | None
    adopt: bool
    share_gpu: bool


SETTINGS = pytest.StashKey[Settings]()


def add(parser: pytest.Parser) -> None:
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


def read(config: pytest.Config) -> Settings:
    def one(name: str, parse: Callable[[str], _T]) -> _T | None:
        text = _given(config, name)
        return None if text == "" else _parse(name, str(text), parse)

    return Settings(
        backends=tuple(_given(config, "backend")) or ("gloo",),
        required=dict(_parse("require", text, _promise) for text in _given(config, "require")),
        setup=one("setup", str),
        start=cast(Start, one("start", _start) or "auto"),
        isolation=cast("Isolation | None", one("isolation", _choice(Isolation))),
        timeout=one("timeout", _seconds),
        diagnose=one("diagnose", _choice(Literal["on", "off"])) != "off",
        start_timeout=one("start-timeout", _seconds) or 300.0,
        max_ranks=one("max-ranks", _whole_number(1)) or 128,
        seed=one("seed", _whole_number(0)),
        adopt=_given(config, "adopt"),
        share_gpu=_given(config, "share-gpu"),
    )


def is_seconds(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 < value < math.inf


def _key(name: str) -> str:
    return f"c10d_{name.replace('-', '_')}"


def _given(config: pytest.Config, name: str) -> Any:
    value = config.getoption(_key(name))
    try:
        return config.getini(_key(name)) if value is None else value
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{_key(name)}: {error}") from None


def _parse(name: str, text: str, parse: Callable[[str], _T]) -> _T:
    try:
        return parse(text.strip())
    except ValueError as error:
        raise pytest.UsageError(f"--c10d-{name} ({_key(name)}) is {text!r}; {error}") from None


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


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"give a whole number from {least} up")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not is_seconds(seconds):
        raise ValueError("give a number of seconds above 0")
    return seconds


def _promise(text: str) -> tuple[str, int | None]:
    name, separator, devices = text.partition("=")
    return name.strip(), _whole_number(1)(devices.strip()) if separator else None
