"""The suite that `c10d-test check` runs: a subclass of each base that tests a backend."""

from pytest_c10d import common
from pytest_c10d.marks.known_failures import CHECKED

globals().update(
    (name, type(name, (getattr(common, base),), {"__module__": __name__}))
    for name, base in CHECKED.items()
)
