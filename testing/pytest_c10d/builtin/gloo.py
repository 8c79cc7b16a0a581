"""Gloo, on CPU."""

from ..backend import Backend
from .gloo_defects import comm, timeouts, training

GLOO = Backend("gloo", known_failures=(*comm.DEFECTS, *training.DEFECTS, *timeouts.DEFECTS))
