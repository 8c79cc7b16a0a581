from pytest_c10d import GLOO, requires_gloo
from pytest_c10d.common import AbstractTimeoutTest


@requires_gloo
class TestTimeout(AbstractTimeoutTest):
    backend = GLOO
