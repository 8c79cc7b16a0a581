"""Prepares a new interpreter for tracing and for pretend GPUs, before its program runs.

Python finds this file through PYTHONPATH. Each script runs it, and with adoption or pretend GPUs so
does each Python below pytest. It imports only `pytest_c10d.early` until torch is imported.
"""

import os
import sys


def _reach() -> None:
    try:
        from pytest_c10d.early import import_hooks, script
    except ImportError:
        # This Python belongs to another environment. The summary will call its test unchecked.
        return
    script.pretend_if_asked()
    if stem := os.environ.get(script.STEM):
        script.prepare(stem)
    # Watching comes second, since its wrapper begins a new trace and so must be outside the
    # wrappers that a script gets.
    if folder := os.environ.get("PYTEST_C10D_WATCH"):
        import_hooks.when_imported("torch", lambda _: _follow(folder))


def _follow(folder: str) -> None:
    from pytest_c10d.tracing import watched

    watched.follow(folder)


def _give_way() -> None:
    """Takes this folder off `sys.path`, and runs the sitecustomize that this file hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    del sys.modules["sitecustomize"]
    # If there is no other sitecustomize, this import raises, and Python takes that error to mean
    # that there was none at all.
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401


_reach()
_give_way()
