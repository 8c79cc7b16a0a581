"""Tells from a test file's text, before it is imported, that one of its tests will need ranks."""

import ast
import re
from pathlib import Path

import pytest

_SELECTING = ("keyword", "markexpr", "deselect", "lf", "stepwise", "collectonly", "setupplan")
_MAY_SKIP = re.compile(rb"skip|requires_|backend|xfail|c10d_needs|env\b|nodes", re.IGNORECASE)


def runs_whole_files(config: pytest.Config) -> bool:
    is_selecting = any(config.getoption(name, None) for name in _SELECTING)
    return not is_selecting and not any("::" in argument for argument in config.args)


def surely_needs_ranks(path: Path) -> bool:
    """In doubt it says no, since nothing may start in a run that uses no ranks."""
    text = path.read_bytes()
    if b"mark.ranks" not in text or _MAY_SKIP.search(text):
        return False
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return False
    return any(
        "mark.ranks" in ast.unparse(decorator).partition("(")[0]
        for one in statements
        if isinstance(one, (ast.FunctionDef, ast.ClassDef)) and one.name.lower().startswith("test")
        for decorator in one.decorator_list
    )
