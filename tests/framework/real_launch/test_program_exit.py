"""A forked process's exit runs the destructors that Python's own would."""

import sys
import zipfile

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")

# By where the object is kept: whether Python finishes its file.
PLACES = {
    "kept = writer()": True,
    "json.decoder.kept = writer()": True,
    "logging.Filter.kept = writer()": True,
    "ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer()))": False,
}
SUITE = f"""
    import ctypes, json.decoder, logging, pytest, torch, torch.multiprocessing as mp

    PLACES = {list(PLACES)}

    def leave_writers(_, kind):
        for number, place in enumerate(PLACES):
            # It has no `__del__`. Its C++ destructor finishes the file.
            globals()["writer"] = lambda: torch._C.PyTorchFileWriter(f"{{kind}}{{number}}.zip")
            exec(place, globals())

    def leave_c_streams(kind):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = libc.strdup.restype = ctypes.c_void_p
        libc.fputs(b"flushed", ctypes.c_void_p(libc.fopen(f"{{kind}}.log".encode(), b"w")))
        command = ctypes.c_void_p(libc.strdup(f"touch {{kind}}.handled".encode()))
        libc["__cxa_atexit"](libc.system, command, None)

    def test_spawned():
        mp.spawn(leave_writers, ("spawned",))

    @pytest.mark.ranks(1)
    def test_kept():
        leave_writers(0, "kept")
        leave_c_streams("kept")

    @pytest.mark.ranks(1, isolation="process")
    def test_fresh():
        leave_writers(0, "fresh")
        leave_c_streams("fresh")

    @pytest.mark.xfail(raises=KeyError)
    @pytest.mark.ranks(1, isolation="process")
    def test_failing():
        leave_c_streams("failing")
        raise KeyError
"""


def run_it(project, *args):
    project.with_cold_servers().write("test_it.py", SUITE)
    assert project.run(*args).status == 0
    return project


def finished(project, kind):
    return [zipfile.is_zipfile(project.folder / f"{kind}{n}.zip") for n in range(len(PLACES))]


@pytest.fixture(scope="module")
def ran(new_project):
    return run_it(new_project(), "--c10d-adopt")


@pytest.mark.exhaustive
def test_what_python_itself_finishes(project):
    assert finished(run_it(project, "-k", "spawned"), "spawned") == list(PLACES.values())


@pytest.mark.parametrize("kind", ["spawned", "kept"])
def test_a_native_object_is_freed_where_python_frees_it(ran, kind):
    assert finished(ran, kind) == list(PLACES.values())


def test_a_fresh_rank_frees_the_globals_of_the_users_modules(ran):
    assert finished(ran, "fresh")[0]


@pytest.mark.parametrize("kind", ["kept", "fresh", "failing"])
def test_c_streams_are_flushed(ran, kind):
    assert ran.read(f"{kind}.log") == "flushed"


@pytest.mark.parametrize("kind", ["kept", "fresh"])
def test_exit_handlers_in_c_run(ran, kind):
    assert (ran.folder / f"{kind}.handled").exists()
