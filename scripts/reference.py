"""Writes docs/api.md, the reference of every public name, from the source's own docstrings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """\
# Python reference

<!-- `python scripts/run.py docs` writes this page. To change it, edit the docstrings. -->

This page has every public name. All else in the package may change without notice.

| In a test | Is |
|---|---|
| `@pytest.mark.ranks(*sizes, **keywords)` | The marker that makes one test for each world size, \
2 by default. It takes the [`RankKeywords`](#rankkeywords). |
| `@pytest.mark.c10d_needs(*capabilities)` | The marker that skips a ranked test if its backend \
lacks these [capabilities](backends.md#capabilities). |
| `world` | The fixture that gives a ranked test its [`World`](#world). |
| `run_ranks` | The fixture that gives an ordinary test a [`RunRanks`](#runranks). |"""
# The runner uses these members, and users have no need to.
INTERNAL = {
    "Backend": {"tolerance", "device_slots", "backend_string", "torch_backends"},
    "KnownFailure": {"kinds", "describe", "applies", "is_strict"},
    "MultiProcessTestCase": {"run", "debug"},
    "AbstractStoreTest": {"backend", "team"},
}
OPERATORS = {"__call__", "__add__", "__getitem__"}
PUBLIC_BASES = {"Exception", "RankFailure", "TypedDict", "unittest.TestCase"}
WIDTH = 88


def render() -> str:
    """Returns the text of the whole page."""
    package: Any = griffe.load("pytest_c10d", search_paths=[ROOT / "testing"])
    parts = [INTRODUCTION]
    for module in (package, package["common"]):
        parts.append(f"## `{module.path}`")
        for name in sorted(module.exports, key=str.lower):
            parts += describe(name, module[name].final_target)
    return "\n\n".join(parts) + "\n"


def describe(name: str, target: Any) -> Iterator[str]:
    """Yields the paragraphs for one public name, and for a class those of its members."""
    yield f"### `{name}`"
    if target.is_function:
        yield code(signature(name, target))
    elif target.is_class:
        yield code(class_signature(name, target))
    yield target.docstring.value
    if target.is_class:
        for member in members_of(target):
            yield f"#### `{name}.{member.name}`"
            if member.is_function:
                yield code(signature(member.name, member))
            else:
                yield code(f"{member.name}: {member.annotation}")
            yield member.docstring.value


def members_of(cls: Any) -> Iterator[Any]:
    """Yields a class's public members: its fields, and then its methods. Tests are left out."""
    # The other bases have only tests and their helpers.
    if cls.name.startswith("Abstract") and cls.name != "AbstractStoreTest":
        return
    for member in sorted(cls.all_members.values(), key=lambda member: member.is_function):
        is_hidden = member.name.startswith(("_", "test_")) and member.name not in OPERATORS
        if not is_hidden and member.name not in INTERNAL.get(cls.name, ()):
            yield member


def class_signature(name: str, cls: Any) -> str:
    """Returns the call that makes an instance, or the class's header if users make none."""
    if name in ("Backend", "KnownFailure"):
        return signature(name, cls["__init__"]).removesuffix(" -> None")
    public_bases = [str(base) for base in cls.bases if str(base) in PUBLIC_BASES]
    return f"class {name}({', '.join(public_bases)})".removesuffix("()")


def signature(name: str, function: Any) -> str:
    """Returns a function's signature, with a line for each parameter if one line is too short."""
    kinds = griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    words: list[str] = []
    last_kind = None
    for parameter in function.parameters:
        if parameter.name == "self":
            continue
        if last_kind == kinds.positional_only and parameter.kind != last_kind:
            words.append("/")
        if parameter.kind == kinds.keyword_only and last_kind not in (
            kinds.keyword_only,
            kinds.var_positional,
        ):
            words.append("*")
        word = f"{stars.get(parameter.kind, '')}{parameter.name}: {parameter.annotation}"
        if parameter.default is not None and parameter.kind not in stars:
            word += f" = {parameter.default}"
        words.append(word)
        last_kind = parameter.kind
    returns = f" -> {function.returns}"
    in_one_line = f"{name}({', '.join(words)}){returns}"
    if len(in_one_line) <= WIDTH:
        return in_one_line
    return "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){returns}"])


def code(text: str) -> str:
    return f"```text\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
