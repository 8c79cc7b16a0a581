"""Whether a program has left an object whose destructor may do more than free memory."""

import collections
import gc
import importlib.machinery
import sys

from .. import finalizers
from .._compat import python_api, torch_api
from ..protocol.template import is_torchs_own

_LOADED_BY_TORCH_OR_TESTS = ("cuda", "triton", "optree", "coverage", "hypothesis", "psutil")
_KNOWN = {*sys.stdlib_module_names, *_LOADED_BY_TORCH_OR_TESTS} - {"_dbm", "_gdbm"}
"""In these packages, an object that has something to save has a `__del__`."""
_in_the_template: dict[int, int] = {}


def note() -> None:
    """In the template, after it has loaded modules."""
    torch_api.use_a_script_object()
    _in_the_template.update(_reference_counts())


def are_due() -> bool:
    """As the interpreter ends. Where it cannot be told, they are."""
    if not _in_the_template or _has_an_unknown_extension() or _has_a_finalizer():
        return True
    # Python is about to free them in any case, unless the program has kept one elsewhere.
    torch_api.drop_groups()
    return _has_a_native_object_of_torchs()


def _has_an_unknown_extension() -> bool:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _KNOWN and not is_torchs_own(name):
            # Not by getattr, which lazy modules answer by importing.
            loader = getattr(module, "__dict__", {}).get("__loader__")
            if isinstance(loader, importlib.machinery.ExtensionFileLoader):
                return True
    return False


def _has_a_finalizer() -> bool:
    """The collector lists only what the rank has made."""
    return any(map(finalizers.may_save_something, finalizers.among(gc.get_objects())))


def _has_a_native_object_of_torchs() -> bool:
    """Most are never listed. Each shows as a reference to its class that nothing else explains."""
    counts, made = _reference_counts(), gc.get_objects()
    if not torch_api.native_classes().isdisjoint(map(type, made)):
        return True
    explained = collections.Counter(filter(counts.__contains__, map(id, gc.get_referents(*made))))
    return any(count - explained[one] != _in_the_template.get(one) for one, count in counts.items())


def _reference_counts() -> dict[int, int]:
    classes = torch_api.native_classes()
    return {id(cls): sys.getrefcount(cls) for cls in classes if not python_api.is_listed(cls)}
