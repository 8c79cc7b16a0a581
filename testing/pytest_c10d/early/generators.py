"""Seeds the random generators that the OS would have seeded.

Their numbers then differ from rank to rank, and can be repeated in another run.
"""

import os
import sys

from .import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_counts: dict[str, int] = {}
"""How many generators each source line has made since the last call of `seed`."""
_seed = _pid = 0


def take_over(value: int) -> None:
    """Seeds random, numpy and torch as each loads, and each generator that is made with no seed."""
    seed(value)
    when_imported("random", _take_over_python)
    when_imported("numpy.random", _take_over_numpy)
    when_imported("torch", _seed_torch)


def seed(value: int) -> None:
    """Seeds the global generators that are loaded, and all generators that are yet to be made."""
    global _seed, _pid
    _seed = value
    _pid = os.getpid()
    _counts.clear()
    for name in sys.modules.keys() & {"random", "numpy.random"}:
        sys.modules[name].seed(value % 2**32)
    if torch := sys.modules.get("torch"):
        _seed_torch(torch)


def _seed_torch(torch: "Any") -> None:
    # Pretend GPUs set one of these versions too.
    if torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None):
        torch.manual_seed(_seed)
    else:
        # torch.manual_seed formats a stack for each kind of device, which takes milliseconds.
        torch.default_generator.manual_seed(_seed)


def _take_over_python(random: "Any") -> None:
    if not hasattr(random, "SystemRandom"):
        # A script has a random.py of its own.
        return
    real_seed = random.Random.seed

    def seed(self: object, a: object = None, version: int = 2) -> None:
        real_seed(self, _seed_for(sys._getframe(1)) if a is None else a, version)

    random.Random.seed = seed
    random.seed(_seed % 2**32)


def _take_over_numpy(numpy: "Any") -> None:
    from_the_os = numpy.bit_generator.randbits
    numpy.bit_generator.randbits = lambda count: _seed_for(sys._getframe(1)) or from_the_os(count)
    numpy.seed(_seed % 2**32)


def _seed_for(frame: "FrameType") -> int | None:
    """Returns a seed that depends on the line which makes a generator.

    None means that the OS is to seed the generator as usual.
    """
    while frame.f_back and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    # The standard library's generators, as in tempfile, must not repeat their numbers. Nor must
    # the generators of a rank's child processes.
    if module.partition(".")[0] in sys.stdlib_module_names or os.getpid() != _pid:
        return None
    line = f"{module}:{frame.f_lineno}"
    _counts[line] = _counts.get(line, 0) + 1
    return int.from_bytes(f"{_seed} {line} {_counts[line]}".encode(errors="replace"), "big")
