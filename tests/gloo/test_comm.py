from pytest_c10d import GLOO, requires_gloo
from pytest_c10d.common import AbstractCommTest


@requires_gloo
class TestComm(AbstractCommTest):
    backend = GLOO
