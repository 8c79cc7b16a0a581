"""The manual's examples run, its links lead somewhere, and its lists are whole."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_c10d import GLOO, common

ROOT = Path(__file__).parents[2]
# MkDocs checks the links of the pages in docs/.
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *ROOT.glob("examples/*/README.md"),
]


def read(name):
    return (ROOT / name).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def test_the_examples_run(project):
    shown = {}
    project.write("test_scale.py", blocks("docs/comparing.md", "python")[0])
    for name, page in (
        ("mean", "nccl-rules"),
        ("loss", "diagnosis"),
        ("tables", "real-launch"),
        ("saved", "shake"),
    ):
        project.write(f"test_{name}.py", blocks(f"docs/{page}.md", "python")[0])
        shown[name] = blocks(f"docs/{page}.md", "text")[0]
    project.write("train.py", "print('loss')")
    rest = [*blocks("docs/writing-tests.md", "python"), *blocks("docs/training.md", "python")]
    for number, code in enumerate(rest):
        project.write(f"test_{number}.py", code)
    run = project.run("-k", "not gpu")
    told = re.sub(r"(?m)^E +", "", run.results.pop("test_scale").text)
    assert blocks("docs/comparing.md", "text")[0] in told
    for name, text in shown.items():
        told = run.results.pop(f"test_{name}[gloo-2]").text
        # On some releases gloo hangs in a call of unequal sizes.
        told = told.removeprefix("deadlock: ") if text.startswith("mismatch") else told
        assert told.startswith(text.partition("Reproduce with")[0].rstrip())
    assert list(run.outcomes().values()) == ["passed"] * 8, run.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "RunRanks.compare" in (tmp_path / "api.html").read_text("utf-8")


def test_the_reference_is_that_of_the_source():
    render = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["render"]
    assert read("docs/api.md") == render(), "run: python scripts/run.py docs"


def test_every_option_is_listed(pytestconfig):
    options = [name for name in vars(pytestconfig.option) if name.startswith("c10d_")]
    listed = re.findall(r"^\| `--([\w-]+)", read("docs/options.md"), re.MULTILINE)
    assert sorted(name.replace("-", "_") for name in listed) == sorted(options)


def test_every_known_defect_is_listed():
    bases = [getattr(common, name) for name in common.__all__]
    entries = [entry for owner in (GLOO, *bases) for entry in getattr(owner, "known_failures", ())]
    # The others mark what gloo gained between two releases.
    defects = [entry.test for entry in entries if " is missing in " not in entry.reason]
    names = {re.search(r"test_\w+", test)[0] for test in defects}
    assert [name for name in names if f"`{name}`" not in read("docs/known-defects.md")] == []


def test_the_architecture_names_every_folder():
    package = ROOT / "testing" / "pytest_c10d"
    folders = [path.parent.name for path in package.glob("*/__init__.py")]
    assert [name for name in folders if f"| `{name}/` |" not in read("docs/architecture.md")] == []
