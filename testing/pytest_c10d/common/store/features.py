"""The optional features that a store may lack."""

import difflib
from collections.abc import Callable, Collection
from typing import Any

PROBES: dict[str, Callable[[Any], object]] = {
    "append": lambda store: store.append("probe", "1"),
    "barrier": lambda store: store.barrier("probe", 1),
    "clone": lambda store: store.clone(),
    "delete_key": lambda store: store.delete_key("probe"),
    "list_keys": lambda store: store.list_keys(),
    "multi_get": lambda store: store.multi_get(["probe"]),
    "multi_set": lambda store: store.multi_set(["probe"], ["1"]),
    "num_keys": lambda store: store.num_keys(),
    "queues": lambda store: store.queue_push("queue", "1"),
}
"""A call that uses each optional method, on a store that holds the key "probe"."""
NAMES = (*PROBES, "processes")


def check_names(owner: str, unsupported: object) -> None:
    """Raises ValueError unless the `unsupported` of the class `owner` lists only known features."""
    if isinstance(unsupported, str) or not isinstance(unsupported, Collection):
        raise ValueError(f"{owner}.unsupported must be a list of names; got {unsupported!r}")
    for name in unsupported:
        if name not in NAMES:
            close = difflib.get_close_matches(str(name), NAMES, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(NAMES)}"
            raise ValueError(f"{owner}.unsupported: unknown store feature {name!r}; {hint}")
