"""Fails when something private to pytest or torch moves, and pins our own public names."""

import copy
import logging
import types

import pytest

import pytest_c10d
from pytest_c10d import _pytest_private, _torch_private


def test_the_public_names():
    assert pytest_c10d.__all__ == [
        *("GLOO", "NCCL", "Backend", "KnownFailure", "MultiProcessTestCase"),
        *("RankCrash", "RankHang", "World"),
        *("requires_backend", "requires_gloo", "requires_nccl", "requires_nccl_version"),
        *("skip_if_lt_x_gpu", "skip_if_rocm", "skip_if_win32"),
    ]


def test_base_temp(request, tmp_path):
    config = types.SimpleNamespace(_tmp_path_factory=copy.copy(request.config._tmp_path_factory))
    _pytest_private.move_base_temp(config, tmp_path / "moved")
    assert _pytest_private.base_temp(config) == (tmp_path / "moved").resolve()


def test_item_and_session_internals(request):
    assert callable(request.session._setupstate.teardown_exact)
    assert callable(request.node._initrequest)
    assert hasattr(request.config.get_terminal_writer(), "_file")
    assert isinstance(_pytest_private.log_formatter(request.config)[0], logging.Formatter)


@pytest.mark.xfail(raises=KeyError, reason="why", strict=True)
def test_an_xfail_can_be_read_and_forgotten(request):
    mark = _pytest_private.evaluated_xfail(request.node)
    assert (mark.reason, mark.raises) == ("why", KeyError)
    _pytest_private.forget_xfail(request.node)
    # pytest evaluates the marks again when the call ends, so this one must go too.
    request.node.own_markers.clear()
    assert _pytest_private.evaluated_xfail(request.node) is None


def test_joined_tracebacks():
    with pytest.raises(ZeroDivisionError) as caught:
        divmod(1, 0)
    joined = _pytest_private.join_tracebacks(["before", caught.getrepr(), "after"], "f", 3, "short")
    text = str(joined)
    assert text.index("before") < text.index("E   ") < text.rindex("after")
    assert (joined.reprcrash.lineno, joined.reprcrash.message) == (3, "short")


def test_skipping_at_the_item():
    with pytest.raises(pytest.skip.Exception, match="why"):
        _pytest_private.skip_at_item("why")


@pytest.mark.ranks(1)
def test_torch_internals():
    import torch
    import torch.distributed as dist

    group = dist.group.WORLD
    before = _torch_private.sequence_number(group)
    dist.all_reduce(torch.ones(1))
    assert _torch_private.sequence_number(group) == before + 1
    assert _torch_private.group_timeout(group) == 30 * 60
    assert isinstance(_torch_private.unfinished_collectives(), list)
    assert hasattr(dist.distributed_c10d, _torch_private.GROUP_MAKER)
    _torch_private.hide_from_dynamo(lambda: None)
