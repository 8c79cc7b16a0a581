"""The example in docs/stores.md, run as a reader would."""

import re
from pathlib import Path

from pytest_c10d.common.store import features

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = (DOCS / "stores.md").read_text(encoding="utf-8")


def test_example_passes(project):
    (example,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    project.write("test_my_store.py", example)
    # tests/store runs these on the same store, where each takes a second.
    run = project.run("-k", "not timeout")
    outcomes = list(run.outcomes().values())
    assert run.status == 0
    assert outcomes.count("passed") > 20
    assert outcomes.count("xfailed") == example.count("KnownFailure(")


def test_every_feature_is_explained():
    explained = (DOCS / "api.md").read_text("utf-8").partition("AbstractStoreTest.unsupported")[2]
    assert [name for name in features.NAMES if f"`{name}`" not in explained] == []
