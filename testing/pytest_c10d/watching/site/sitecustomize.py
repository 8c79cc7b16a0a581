"""Each script, and with adoption or pretend GPUs each Python below pytest, runs this first.

It gets there by way of PYTHONPATH, and imports only `pytest_c10d.early` until torch is imported.
"""

import os
import sys


def _reach() -> None:
    try:
        from pytest_c10d.early import import_hooks, script
    except ImportError:
        # Another environment's Python. The summary will call its test unchecked.
        return
    script.pretend_if_asked()
    if stem := os.environ.get(script.STEM):
        script.prepare(stem)
    # Second, since it begins a new trace around the wrappers that a script has got.
    if folder := os.environ.get("PYTEST_C10D_WATCH"):
        import_hooks.when_imported("torch", lambda _: _follow(folder))


def _follow(folder: str) -> None:
    from pytest_c10d.tracing import watched

    watched.follow(folder)


def _give_way() -> None:
    """Leaves the path as it would have been, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    del sys.modules["sitecustomize"]
    # If there is none, Python takes this import's error to say that there never was one.
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401


_reach()
_give_way()
