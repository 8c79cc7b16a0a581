"""Ranks for adopted tests, which like torch's own processes know nothing of the pytest run."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

ALONE = "PYTEST_C10D_ALONE"
"""The variable that holds an `Alone`. Being among a test's, it also picks a template of its own."""


@dataclass(frozen=True)
class Alone:
    """The pytest run that such ranks make in place of the controller's."""

    args: list[str]
    options: dict[str, Any]
    sys_path: list[str]
    environment: dict[str, str]
    """As it was after collection."""

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Alone":
        return cls(**json.loads(text))
