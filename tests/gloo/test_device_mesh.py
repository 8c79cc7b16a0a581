from pytest_c10d import GLOO, requires_gloo
from pytest_c10d.common import AbstractDeviceMeshTest


@requires_gloo
class TestDeviceMesh(AbstractDeviceMeshTest):
    backend = GLOO
