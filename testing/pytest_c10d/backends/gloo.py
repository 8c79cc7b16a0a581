"""The description of gloo, on the CPU."""

from . import machine
from .backend import Backend
from .capabilities import OPERATIONS
from .gloo_defects import DEFECTS

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_ONLY_SENT = ("int16", "uint16", "uint32", "uint64", *_FLOAT8)
"""The dtypes that gloo can send and receive, but that its collectives refuse."""
_ANY_DTYPE = ("send", "recv", "batch_isend_irecv", "barrier", "monitored_barrier")
"""The operations that do not depend on a dtype."""


def _unsupported(release: tuple[int, ...]) -> set[str]:
    """Returns the capabilities that gloo lacks in a release of torch."""
    collectives = [name for name in OPERATIONS if name not in _ANY_DTYPE]
    names = {f"{operation}+{dtype}" for operation in collectives for dtype in _ONLY_SENT}
    names |= {"gather+complex64", "gather+complex128", "all_gather+uneven", "all_to_all+uneven"}
    names |= {"PREMUL_SUM", "float16_avg_range", "min_max_keep_nan", "reduce_keeps_inputs"}
    names |= {"abort", "completion_hooks", "device_coalescing", "shrink", "split"}
    if release <= (2, 10):
        names.add("all_to_all")
    if release > (2, 13):
        names -= {f"broadcast+{dtype}" for dtype in _FLOAT8}
    if release >= (2, 16):
        names.remove("split")
    return names


GLOO = Backend("gloo", unsupported=_unsupported(machine.release()), known_failures=DEFECTS)
"""The description of gloo on the CPU, with its known failures and the capabilities it lacks.

The name `"gloo"` stands for this description.
"""
