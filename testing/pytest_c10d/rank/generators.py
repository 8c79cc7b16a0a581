"""Seeds the generators that the OS would have seeded, so that they differ by rank and repeat."""

import collections
import functools
import hashlib
import random
import sys
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from .._compat import python_api
from .import_hooks import when_imported

_seed_python, _set_python_state = random.Random.seed, random.Random.setstate


class _Seeds:
    """Stands in for the OS. A generator's seed depends on the line that has made it."""

    def __init__(self) -> None:
        self.seed: int | None = None
        """None in a child of a rank, whose generators the OS seeds as usual."""
        self.is_loading = True
        self.counts: collections.Counter[str] = collections.Counter()
        self.python: dict[int, tuple[weakref.ref[random.Random], str]] = {}
        self.numpy: list[tuple[Any, str]] = []
        """These two have those that were made before the first test, each with its name."""
        self.entropies: dict[int, str] = {}

    def name(self, frame: FrameType | None) -> str | None:
        while frame and frame.f_globals.get("__name__") == "random":
            frame = frame.f_back
        module = str(frame and frame.f_globals.get("__name__"))
        # Python's own, as in tempfile, must not repeat.
        if not frame or self.seed is None or module.partition(".")[0] in sys.stdlib_module_names:
            return None
        self.counts[line := f"{module}:{frame.f_lineno}"] += 1
        return f"{line} {self.counts[line]}"

    def value(self, name: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {name}".encode()).digest()[:16], "big")


_seeds = _Seeds()


def take_over(seed: int) -> None:
    """As the interpreter starts. torch and NumPy are seeded whenever they load."""
    _seeds.seed = seed
    random.seed(seed)
    for name, method in {"seed": _seed, "setstate": _setstate}.items():
        setattr(random.Random, name, method)
    when_imported("torch", lambda torch: torch.default_generator.manual_seed(seed))
    when_imported("numpy.random", functools.partial(_take_over_numpy, seed))


def take_back(seed: int) -> None:
    """After a plugin has given every process's global generators one seed."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)


def leave_to_the_os() -> None:
    _seeds.seed = None


def note_numpys(objects: Iterable[Any]) -> None:
    """In the template. NumPy's generators are written in C, so they have to be searched for."""
    if _seeds.entropies:
        kind = sys.modules["numpy.random"].BitGenerator
        for generator in (one for one in objects if issubclass(type(one), kind)):
            entropy = getattr(python_api.seed_sequence(generator), "entropy", None)
            if isinstance(entropy, int) and entropy in _seeds.entropies:
                _seeds.numpy.append((generator, _seeds.entropies[entropy]))


def seed(value: int) -> None:
    """For a test: the three global generators, and those that the rank has inherited."""
    torch, numpy = sys.modules["torch"], sys.modules["numpy.random"]
    random.seed(value)
    numpy.seed(value % 2**32)
    if torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None):
        torch.manual_seed(value)
    else:
        # torch.manual_seed formats a stack for each kind of device, which takes milliseconds.
        torch.default_generator.manual_seed(value)
    _seeds.seed = value
    if not _seeds.is_loading:
        _seeds.counts.clear()
        return
    _seeds.is_loading = False
    for reference, name in _seeds.python.values():
        if (generator := reference()) is not None:
            _seed_python(generator, _seeds.value(name))
    for bits, name in _seeds.numpy:
        sequence = numpy.SeedSequence(
            _seeds.value(name), spawn_key=python_api.seed_sequence(bits).spawn_key
        )
        bits.__init__(sequence)


@functools.wraps(_seed_python)
def _seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    _seeds.python.pop(id(self), None)
    if a is None and (name := _seeds.name(sys._getframe(1))):
        a = _seeds.value(name)
        if _seeds.is_loading:
            _seeds.python[id(self)] = (weakref.ref(self), name)
    _seed_python(self, a, version)


@functools.wraps(_set_python_state)
def _setstate(self: random.Random, state: Any) -> None:
    _seeds.python.pop(id(self), None)
    _set_python_state(self, state)


def _take_over_numpy(seed: int, numpy: Any) -> None:
    from_the_os = numpy.bit_generator.randbits

    def randbits(count: int) -> int:
        if (name := _seeds.name(sys._getframe(1))) is None:
            return int(from_the_os(count))
        if _seeds.is_loading:
            _seeds.entropies[_seeds.value(name)] = name
        return _seeds.value(name)

    numpy.bit_generator.randbits = randbits
    numpy.seed(seed)
