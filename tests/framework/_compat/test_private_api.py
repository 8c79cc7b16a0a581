"""Fails when something private to pytest or torch moves, and pins our own public names."""

import copy
import inspect
import logging
import subprocess
import sys
import threading
import types
from datetime import timedelta
from pathlib import Path

import pytest

import pytest_c10d
from pytest_c10d._compat import patches, pytest_api, python_api, torch_api

PACKAGE = str(Path(pytest_c10d.__file__).parent)


def test_the_public_names():
    assert pytest_c10d.__all__ == [
        *("GLOO", "NCCL", "Backend", "KnownFailure", "MultiProcessTestCase"),
        *("RankCrash", "RankFailure", "RankHang", "RankKeywords", "RecordedCall", "Recording"),
        *("RunRanks", "ScriptOutput", "World", "is_rank"),
        *("requires_backend", "requires_gloo", "requires_nccl", "requires_nccl_version"),
        *("shared_fixture", "skip_if_lt_x_gpu", "skip_if_rocm", "skip_if_win32"),
    ]


def test_base_temp(request, tmp_path):
    config = types.SimpleNamespace(_tmp_path_factory=copy.copy(request.config._tmp_path_factory))
    pytest_api.move_base_temp(config, tmp_path / "moved")
    assert pytest_api.base_temp(config) == (tmp_path / "moved").resolve()


def test_item_and_session_internals(request):
    assert callable(request.session._setupstate.teardown_exact)
    assert callable(request.node._initrequest)
    assert hasattr(request.config.get_terminal_writer(), "_file")
    assert isinstance(pytest_api.log_formatter(request.config)[0], logging.Formatter)


@pytest.mark.xfail(raises=KeyError, reason="why", strict=True)
def test_an_xfail_can_be_read_and_forgotten(request):
    mark = pytest_api.evaluated_xfail(request.node)
    assert (mark.reason, mark.raises) == ("why", KeyError)
    pytest_api.forget_xfail(request.node)
    # pytest evaluates the marks again when the call ends, so this one must go too.
    request.node.own_markers.clear()
    assert pytest_api.evaluated_xfail(request.node) is None


def test_joined_tracebacks():
    with pytest.raises(ZeroDivisionError) as caught:
        divmod(1, 0)
    joined = pytest_api.join_tracebacks(["before", caught.getrepr(), "after"], "f", 3, "short")
    text = str(joined)
    assert text.index("before") < text.index("E   ") < text.rindex("after")
    assert (joined.reprcrash.lineno, joined.reprcrash.message) == (3, "short")


def test_skipping_at_the_item():
    with pytest.raises(pytest.skip.Exception, match="why"):
        raise pytest_api.make_skip("why", at_item=True)


@pytest.mark.ranks(1, isolation="process")
def test_torch_internals():
    import torch
    import torch.distributed as dist

    from pytest_c10d._compat import dispatcher

    group = dist.group.WORLD
    before = torch_api.sequence_number(group)
    dist.all_reduce(torch.ones(1))
    assert torch_api.sequence_number(group) == before + 1
    assert torch_api.group_timeout(group) == 30 * 60
    assert callable(dispatcher.Future.wait)
    seen = []
    patches.watch_group_making(lambda *given: given[1:4], lambda *ended: seen.append(ended))
    made = dist.new_group([0])
    assert seen == [(([0], 1, 0), made)]
    torch_api.hide_from_dynamo(lambda: None)


@pytest.mark.ranks(1, isolation="process", diagnose=False)
def test_a_kernel_sees_a_call_from_cpp():
    import torch
    import torch.distributed as dist

    from pytest_c10d._compat import dispatcher

    operator, seen = dispatcher.operators("c10d")["allreduce_coalesced_"], []

    def around(proceed, args):
        given = dict(zip(dispatcher.parameters(operator), args, strict=False))
        seen.append(dispatcher.unbox_group(given["process_group"]))
        seen.append(dispatcher.unbox_reduce_op(given["reduce_op"]))
        seen.append(type(dispatcher.unbox_work(result := proceed())))
        return result

    dispatcher.add_kernel(operator, around)
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = dist.ReduceOp.MAX
    dist.group.WORLD.allreduce_coalesced([torch.ones(1)], options).wait()
    assert seen == [dist.group.WORLD, dist.ReduceOp.MAX.value, dist.Work]


@pytest.mark.ranks(2)
def test_unfinished_collectives(world):
    import torch
    import torch.distributed as dist

    if torch.__version__ < "2.11":
        pytest.skip("this release's gloo has no Flight Recorder")
    if world.rank == 1:
        world.store.wait(["looked"])
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if world.rank == 0:
        found = torch_api.unfinished_collectives()
        world.store.set("looked", "")
        number = torch_api.sequence_number(dist.group.WORLD)
        assert found == [(dist.group.WORLD.group_name, number, "gloo:all_reduce")]
    work.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="libuv closes no connection at a timeout")
@pytest.mark.ranks(2, diagnose=False, isolation="process")
def test_hanging_up_frees_a_peer(world):
    import torch
    import torch.distributed as dist

    if world.rank == 0:
        torch_api.hang_up()
        world.store.wait(["freed"])
        return
    with pytest.raises(RuntimeError, match=r"Connection (closed|reset)"):
        dist.recv(torch.ones(1), 0)
    world.store.set("freed", "")


def test_interpreter_flags():
    script = "from pytest_c10d._compat.python_api import *; print(*interpreter_flags())"
    flags = ["-OO", "-bb", "-Wignore::UserWarning", "-Xmine=1", "-Xint_max_str_digits=999"]
    told = subprocess.check_output([sys.executable, *flags, "-c", script], text=True, timeout=120)
    assert [flag for flag in flags if flag not in told.replace("-X ", "-X").split()] == []


def test_the_exception_that_a_thread_handles():
    try:
        raise KeyError
    except KeyError as error:
        assert python_api.handled_exception(threading.get_ident()) is error


@pytest.mark.ranks(1, isolation="process", init=False, diagnose=False)
def test_gloo_on_loopback_loses_no_argument(world, monkeypatch):
    import torch.distributed as dist

    c10d = dist.distributed_c10d
    monkeypatch.setattr(
        c10d, "_new_process_group_helper", lambda *a, **k: c10d.ProcessGroupGloo(*a, **k)
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.delenv("GLOO_SOCKET_IFNAME", raising=False)
        patches.keep_gloo_on_loopback()
    made = c10d._new_process_group_helper(world.store, 0, 1, timedelta(seconds=60), _threads=3)
    assert made.options._threads == 3


@pytest.mark.ranks(1, isolation="process", rules="nccl", torchrun_env=True)
def test_every_patch_of_torch_is_installed_in_one_place():
    def is_ours(value):
        for part in ("__func__", "func", "_wrapped"):
            if inspect.getattr_static(value, part, None) is not None and type(value) is not type:
                value = getattr(value, part)
        return type(value) is types.FunctionType and value.__code__.co_filename.startswith(PACKAGE)

    modules = [one for name, one in sys.modules.items() if name.partition(".")[0] == "torch"]
    members = (value for module in modules for value in vars(module).values())
    classes = (one for one in members if issubclass(type(one), type))
    owners = [*modules, *(one for one in classes if one.__module__ != "random")]
    found = {(id(it), name) for it in owners for name, value in vars(it).items() if is_ours(value)}
    assert len(found) > 30
    assert found - {(id(owner), name) for owner, name in patches.installed} == set()
    assert {name for _, name in patches.installed} & {"_make_distributed_pdb", "_DistributedPdb"}


def test_local_variables_are_read_only_in_compat():
    paths = Path(PACKAGE).rglob("*.py")
    assert {path.parent.name for path in paths if "f_locals" in path.read_text("utf-8")} == {
        "_compat"
    }
