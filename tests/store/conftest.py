import pytest
import torch


@pytest.fixture
def legacy_server():
    """Skips a test of the TCPStore server that came before libuv."""
    if torch.__version__ >= "2.16":
        pytest.skip("from 2.16 on, torch has only the libuv server")
