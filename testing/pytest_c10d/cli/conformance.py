"""The test module that `c10d-test check` collects. --c10d-backend supplies the backend."""

from pytest_c10d import common

globals().update(
    (test_class, type(test_class, (getattr(common, base),), {"__module__": __name__}))
    for base in common.__all__
    if base.startswith("Abstract") and base != "AbstractStoreTest"
    for test_class in ["Test" + base.removeprefix("Abstract").removesuffix("Test")]
)
