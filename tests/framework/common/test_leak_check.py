"""The check for leaks tells memory that is held from memory that is free but still resident."""

import platform

import pytest

from pytest_c10d.common.comm.leaks import check_flat

pytestmark = pytest.mark.ranks(1, init=False)


def four_mib():
    # Blocks this small come from the heap, which shrinks by itself only from its top.
    return [b"x" * 2**15 for _ in range(128)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="relies on how glibc's heap works")
def test_freed_memory_is_no_leak(world):
    blocks, pins = [], []

    def cycle(number):
        *freed_later, pin = four_mib()
        blocks.append(freed_later)
        pins.append(pin)
        if number == 42:
            blocks.clear()

    check_flat(world, "cycles", 40, cycle)
    assert (len(blocks), len(pins)) == (0, 43)


def test_held_memory_is_a_leak(world):
    blocks = []
    with pytest.raises(AssertionError, match=r"40 cycles left this behind .*MiB of memory"):
        check_flat(world, "cycles", 40, lambda _: blocks.append(four_mib()))
