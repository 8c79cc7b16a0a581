"""Under `--c10d-adopt`, each Python below pytest runs this as it starts, by way of PYTHONPATH.

It imports nothing until torch is imported.
"""

import os
import sys

VARIABLE = "PYTEST_C10D_WATCH"


class _Finder:
    """Waits for the import of `torch.distributed`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch.distributed":
            return None
        sys.meta_path.remove(self)
        specs = (
            one.find_spec(name, path, target) for one in sys.meta_path if hasattr(one, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_follow(module):  # type: ignore[no-untyped-def]
                load(module)
                _follow(self._folder)

            spec.loader.exec_module = load_and_follow  # type: ignore[method-assign]
        return spec


def follow_once_torch_loads(folder: str) -> None:
    if "torch.distributed" in sys.modules:
        _follow(folder)
    else:
        sys.meta_path.insert(0, _Finder(folder))


def _follow(folder: str) -> None:
    try:
        from pytest_c10d.tracing import watched
    except ImportError:
        # Another environment's Python. The summary will call its test unchecked.
        return
    watched.follow(folder)


def _give_way() -> None:
    """Leaves the path as it would have been, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    del sys.modules["sitecustomize"]
    # If there is none, Python takes this import's error to say that there never was one.
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401


if __name__ == "sitecustomize":
    if os.environ.get(VARIABLE):
        follow_once_torch_loads(os.environ[VARIABLE])
    _give_way()
