"""The example in docs/stores.md, run as a reader would."""

import re
from pathlib import Path

from pytest_c10d.common.store import features

GUIDE = (Path(__file__).parents[2] / "docs" / "stores.md").read_text(encoding="utf-8")


def test_example_passes(pytester):
    (example,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    pytester.makepyfile(test_my_store=example)
    # tests/store runs these on the same store, where each takes a second.
    result = pytester.runpytest_subprocess("-k", "not timeout", timeout=120)
    outcomes = result.parseoutcomes()
    assert result.ret == 0
    assert outcomes["passed"] > 20
    assert outcomes["xfailed"] == example.count("KnownFailure(")


def test_every_feature_is_explained():
    assert [name for name in features.NAMES if f"`{name}`" not in GUIDE] == []
