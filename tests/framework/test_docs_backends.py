"""The code of docs/backends.md runs, and its tables are complete."""

import re
from pathlib import Path

from pytest_c10d.backends import capabilities

GUIDE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text("utf-8")

# The backend that the guide describes, with the gaps and the defect that it declares.
MY_BACKEND = """
    import os
    from pathlib import Path

    import torch
    from c10d_reference import ReferenceGroup

    class Mine(ReferenceGroup):
        def gather(self, *arguments):
            raise NotImplementedError

        def write(self, output, value):
            super().write(output, ~value if value.dtype == torch.bool else value)

    def register():
        assert os.environ["MY_BACKEND_INTERFACE"] == "lo"
        Mine.register("mine")

    def start_engine(rank):
        Path(f"started-{rank}").touch()

    def stop_engine():
        Path("stopped").touch()
"""


def write_guide(project):
    project.write("my_backend.py", MY_BACKEND)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        project.write(name, code)
    group, entry = re.search(r'```toml\n\[.*?"(.*?)"\]\n(.*?)\n```', GUIDE).groups()
    project.write("mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    project.write("mine-1.dist-info/entry_points.txt", f"[{group}]\n" + entry.replace('"', ""))


def test_the_guides_code_runs(project):
    write_guide(project)
    project.write(
        "test_named.py",
        """
        import pytest
        from my_variant import WITH_ENGINE

        @pytest.mark.ranks(2, backend=["mine", WITH_ENGINE])
        def test_named(world):
            assert not world.backend.supports("gather")
        """,
    )
    expected = {
        "test_dtype[mine-2-broadcast-float32]": ("passed", ""),
        "test_dtype[mine-2-gather-float32]": ("skipped", "unsupported: mine has no gather"),
        "test_dtype[mine-2-broadcast-bool]": ("xfailed", "broadcast inverts boolean tensors"),
    }
    run = project.run("test_named.py", *(f"test_mine.py::TestComm::{test}" for test in expected))
    for test, (outcome, reason) in expected.items():
        assert run[test].outcome == outcome, run.output
        assert reason in run[test].reason + run[test].text
    assert "3 passed, 1 skipped, 1 xfailed" in run.output
    assert {"started-0", "started-1", "stopped"} <= {path.name for path in project.folder.iterdir()}


def test_every_capability_is_listed():
    section = GUIDE.partition("## Capabilities")[2].partition("\n## ")[0]
    assert [name for name in capabilities.NAMES if f"`{name}`" not in section] == []
