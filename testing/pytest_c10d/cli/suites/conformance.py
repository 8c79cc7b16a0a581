"""What `c10d-test check` runs: a subclass of each base that tests a backend."""

from pytest_c10d import common

BASES = {
    "Test" + base.removeprefix("Abstract").removesuffix("Test"): base
    for base in common.__all__
    if base.startswith("Abstract") and base != "AbstractStoreTest"
}
globals().update(
    (name, type(name, (getattr(common, base),), {"__module__": __name__}))
    for name, base in BASES.items()
)
