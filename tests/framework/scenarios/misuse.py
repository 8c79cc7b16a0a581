import pytest

from pytest_c10d import (
    MultiProcessTestCase,
    requires_backend,
    requires_gloo,
    requires_nccl_version,
    skip_if_lt_x_gpu,
    skip_if_rocm,
    skip_if_win32,
)

ranks = pytest.mark.ranks


@ranks(0)
def test_zero(): ...


@ranks("2")
def test_text(): ...


@ranks(129)
def test_too_many(): ...


@ranks(2, timeut=3)
def test_keyword(): ...


@pytest.mark.xfail
@ranks(2, timeout=-1)
def test_timeout(): ...


@ranks(2, backend="glue")
def test_backend(): ...


@ranks(2, isolation="thread")
def test_isolation(): ...


@ranks(2, env={"A": 1})
def test_env(): ...


def test_no_marker(world): ...


@skip_if_lt_x_gpu
def test_gate_without_its_argument(): ...


class TestSize(MultiProcessTestCase):
    world_size = -1

    def test_negative_size(self): ...


@requires_gloo
def test_gate_bare(): ...


@requires_gloo()
@skip_if_rocm
def test_gate_called(): ...


@skip_if_win32("no such thing there")
def test_gate_windows(): ...


@skip_if_lt_x_gpu(1000)
@ranks(2)
class TestGated:
    def test_gate_gpus(self): ...


@requires_nccl_version((99, 0))
@ranks(2)
def test_gate_nccl_version(): ...


@requires_backend("glue")
@ranks(2, backend="glue")
def test_gate_backend(): ...
