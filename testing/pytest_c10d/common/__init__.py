"""The conformance suite: abstract bases that any backend or store can inherit."""

from .comm import AbstractCommTest

__all__ = ["AbstractCommTest"]
