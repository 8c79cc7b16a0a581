"""Prints the milliseconds that `analyse` takes for one collective of so many ranks."""

import sys
import timeit

from pytest_c10d.diagnosis import analyse
from pytest_c10d.protocol.trace import GroupState, Status, TracedCall

size, WORLD = int(sys.argv[1]), ((), "0", 0)
members = tuple(range(size))
call = TracedCall("all_reduce", WORLD, size, 0, shape=(4,), size=4, dtype="float32", serial=1)
made, not_made = ({WORLD: GroupState(members, count)} for count in (1, 0))
ended = [[call]] * size, [Status("finished", groups=made)] * size
waiting = [Status("waiting", call=call, groups=made)] * (size - 1)
stuck = [*[[call]] * (size - 1), []], [*waiting, Status("finished", groups=not_made)]

assert (len(analyse(*ended)), len(analyse(*stuck))) == (0, 1)
for given in (ended, stuck):
    print(1000 * min(timeit.repeat(lambda given=given: analyse(*given), number=1, repeat=9)))
