import importlib.util
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "training"


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("accelerate", "lightning_fabric"))),
    reason="needs accelerate and lightning-fabric",
)
@pytest.mark.exhaustive
def test_the_example_passes_under_nccls_rules(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    project.run("--c10d-rules=nccl").assert_all_passed(5)
