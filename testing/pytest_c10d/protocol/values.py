"""Pickles the user's own values, closures and lambdas among them, for another process."""

import io
import marshal
import pickle
import sys
import types
from collections.abc import Collection
from typing import Any

from ..errors import Misuse


def dumps(
    value: object,
    what: str,
    done: str,
    *,
    on_cpu: bool = False,
    copied: Collection[types.ModuleType | None] = (),
) -> bytes:
    """Returns a value pickled, with its tensors copied to the CPU if `on_cpu` is set.

    If the value cannot be pickled, `Misuse` is raised, which says that `what` could not be `done`,
    and why. The functions and classes of the modules in `copied` are sent whole, and not by their
    names.
    """
    if type(value) in (int, float, str, bool):
        return pickle.dumps(value)
    # The import is late, so that a run which sends no value does not pay for it.
    import cloudpickle

    file = io.BytesIO()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Keeps code whole, and may turn tensors into copies on the CPU."""

        def reducer_override(self, part: object) -> Any:
            if isinstance(part, types.CodeType):
                # cloudpickle would drop the file's name, which tracebacks need.
                return marshal.loads, (marshal.dumps(part),)
            copy = _cpu_copy(part) if on_cpu else None
            if copy is None:
                return super().reducer_override(part)
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    # A module that is not loaded under its name is sent whole anyway.
    modules = [one for one in copied if one and sys.modules.get(one.__name__) is one]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        Pickler(file).dump(value)
    except Exception as error:
        raise Misuse(
            f"{what}, of type {_name(type(value))}, could not be {done}, since it cannot be "
            f"pickled: {type(error).__name__}: {error}"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _cpu_copy(part: Any) -> Any:
    """Returns a tensor's copy on the CPU, or None for a meta tensor and for any other object."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(part, torch.Tensor) or part.is_meta:
        return None
    if hasattr(part, "full_tensor"):
        raise TypeError("a DTensor needs its mesh; take its full_tensor() or to_local()")
    if type(part) is torch.nn.Parameter:
        return torch.nn.Parameter(part.detach().to("cpu", copy=True), part.requires_grad)
    # The result of a functional collective becomes a plain tensor once it is waited for.
    plain = part.wait() if hasattr(part, "trigger_wait") else part
    return plain.detach().to("cpu", copy=True)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
