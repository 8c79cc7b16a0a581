"""The description of the reference backend that pytest-c10d needs to test it."""

import functools

from pytest_c10d import Backend

from .group import ReferenceGroup

_INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
_COMPLEX = ("complex64", "complex128")

_UNSUPPORTED = (
    # torch refuses this call for every backend but gloo.
    "monitored_barrier",
    # A future made in Python holds a Python list, which one of these hooks cannot read.
    "ddp_cpp_hooks",
    # torch takes only a backend written in C++ for the smaller group.
    "shrink",
    *(f"{op}+{dtype}" for op in ("AVG", "PREMUL_SUM") for dtype in _INTEGERS),
    *(f"{op}+{dtype}" for op in ("BAND", "BOR", "BXOR") for dtype in _FLOATS + _COMPLEX),
    *(f"{op}+{dtype}" for op in ("PRODUCT", "MIN", "MAX") for dtype in _COMPLEX),
)


def describe(name: str, group_class: type[ReferenceGroup]) -> Backend:
    """Returns the `Backend` for `ReferenceGroup` or a subclass, which ranks register as `name`."""
    return Backend(
        name, setup=functools.partial(group_class.register, name), unsupported=_UNSUPPORTED
    )


REFERENCE = describe("reference", ReferenceGroup)
