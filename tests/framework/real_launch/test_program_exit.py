"""A forked program's exit runs the destructors that Python's own would, and no others."""

import contextlib
import os
import subprocess
import sys
import zipfile

import pytest

from pytest_c10d import RankFailure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only forked ranks skip any")

HEAD = """\
import atexit, json.decoder, logging, os, sys, typing, torch, torch.distributed as dist

def writer():
    # It has no `__del__`. Its C++ destructor finishes the file.
    return torch._C.PyTorchFileWriter(sys.argv[1])

class Mine:
    pass
"""
PLACES = {
    "a class of Python's": "logging.Filter.kept = writer()",
    "a cache of Python's": "Mine.kept = writer(); typing.List[Mine]",
    "a frame that has raised": "(lambda kept: 1 / 0)(writer())",
    "a global": "kept = writer()",
    "a module of Python's": "json.decoder.kept = writer()",
    "a logger": "logging.getLogger('mine').kept = writer()",
    "a class of torch's": "torch.nn.Linear.kept = writer()",
    "a function of torch's": "dist.all_reduce.kept = writer()",
    "a module of torch's": "dist.distributed_c10d.kept = writer()",
    "a patch": "kept = writer(); torch.nn.Module.make = writer",
}
INIT = "dist.init_process_group('gloo')\n"
TRAINS = """\
def train():
    dist.init_process_group('gloo')
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
train()
"""
DUE = {
    "a file": "logging.Filter.kept = open(sys.argv[1], 'w')",
    "a native object in a dict": "logging.Filter.kept = {'it': writer()}",
    "an object of a subclass": "class Own(dist.Store): pass\nkept = Own()",
    "a group that is kept elsewhere": INIT + "logging.Filter.kept = dist.group.WORLD",
    "another package's extension": "import markupsafe._speedups",
}
NOT_DUE = {
    "tensors": "kept = torch.nn.Linear(2, 2)",
    "a mention of a class": "from torch.distributed import Store\nclass Own(Store): pass",
    "groups that are not destroyed": INIT + "dist.new_group([0])",
}
TELLS = """
from pytest_c10d.rank import destructors
destructors.are_due = lambda own=destructors.are_due: os.write(1, b"%r" % own()) < 0
"""


@pytest.fixture
def script(tmp_path):
    return tmp_path / "program.py"


@pytest.mark.parametrize(
    "place",
    [pytest.param(one, marks=[pytest.mark.exhaustive] * (n > 0)) for n, one in enumerate(PLACES)],
)
def test_a_native_object_is_freed_only_where_python_frees_it(run_ranks, tmp_path, script, place):
    script.write_text(HEAD + PLACES[place])
    subprocess.run([sys.executable, script, tmp_path / "real"], timeout=120, check=False)
    with contextlib.suppress(RankFailure):
        run_ranks.script(1, script, tmp_path / "ours")
    assert zipfile.is_zipfile(tmp_path / "ours") == zipfile.is_zipfile(tmp_path / "real")


@pytest.mark.parametrize("left", [*DUE, *NOT_DUE])
def test_what_makes_an_exit_free_everything(run_ranks, tmp_path, script, left):
    script.write_text(HEAD + (DUE | NOT_DUE)[left] + TELLS)
    (output,) = run_ranks.script(1, script, tmp_path / "out")
    assert output.stdout.strip() == str(left in DUE)


@pytest.mark.exhaustive
def test_the_exit_of_a_ddp_script_is_quick_once_its_imports_are_preloaded(run_ranks, script):
    script.write_text(HEAD + TRAINS + TELLS)
    outputs = [run_ranks.script(2, script) for _ in range(2)]
    assert [output.stdout.strip() for output in outputs[1]] == ["False"] * 2


BEFORE_TORCH = """\
import ctypes
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"the last one")), None)
"""


@pytest.mark.exhaustive
def test_every_static_destructor_runs(run_ranks, tmp_path, script, monkeypatch):
    """They run last to first, so torch's own come before this one."""
    (tmp_path / "sitecustomize.py").write_text(BEFORE_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script.write_text("")
    (output,) = run_ranks.script(1, script)
    assert output.stdout.strip() == "the last one"
