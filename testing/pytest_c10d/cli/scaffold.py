"""The text of the test file that `discover` prints."""

import json
import textwrap
from collections.abc import Sequence

from ..backends import registry
from ..marks.known_failures import CHECKED
from ..report import wording
from .plugin import Target

_WIDTH = 100
_DEFECTS = "Defects. The tests below fail on them until each is fixed or made a KnownFailure."


def render(target: Target, unsupported: Sequence[str], defects: Sequence[str], partial: str) -> str:
    """Writes the file. `partial` says why not all was probed, and is empty if all was."""
    command, setup = target.command("discover"), target.setup
    source = registry.source_of(target.backend)
    described = registry.resolve(target.backend, device=target.device)
    if source:
        module, _, attribute = source.partition(":")
        imports = ["import dataclasses", "", f"import {module}", "from pytest_c10d import common"]
        opening = ["BACKEND = dataclasses.replace(", f"    {module}.{attribute},"]
    else:
        imports = ["from pytest_c10d import Backend, common"]
        opening = ["BACKEND = Backend(", f"    {json.dumps(described.name)},"]
    if target.device or not source:
        opening.append(f"    device={json.dumps(described.device)},")
    description = [
        *([_comment(f"PARTIAL. {partial} More may be unsupported.")] if partial else []),
        *map(_comment, [_DEFECTS, *(f"- {defect}" for defect in defects)] if defects else []),
        *opening,
        *(["    setup=register,"] if setup else []),
        *_declarations(unsupported),
        ")",
    ]
    inherited = source.replace(":", ".") if source and described.setup else None
    blocks = [
        "\n".join([_comment(f"Written by: {' '.join(command)}"), "", *imports]),
        *([_register(setup, inherited)] if setup else []),
        "\n".join(description),
        *(f"class {name}(common.{base}):\n    backend = BACKEND" for name, base in CHECKED.items()),
    ]
    return "\n\n\n".join(blocks) + "\n"


def _register(setup: str, inherited: str | None) -> str:
    # Imported here, so that only ranks load it.
    lines = ["def register():"]
    for reference in setup.split(","):
        module, _, function = reference.partition(":")
        lines.append(f"    import {module}{'' if function else '  # noqa: F401'}")
        lines += ["", f"    {module}.{function}()"] if function else []
    if inherited:
        # By another way than its module's name, which the import above may have made local.
        lines[0] = f"def register(described={inherited}.setup):"
        lines.append("    described()")
    return "\n".join(lines)


def _declarations(unsupported: Sequence[str]) -> list[str]:
    if not unsupported:
        return ["    unsupported=[],"]
    names = (f"        {json.dumps(name)}," for name in unsupported)
    return ["    # Every rank refused these with an error.", "    unsupported=[", *names, "    ],"]


def _comment(text: str) -> str:
    """In ASCII, so that the file survives any console's encoding."""
    line = wording.one_line(text, 500).encode("ascii", "backslashreplace").decode()
    return textwrap.fill(line, _WIDTH, initial_indent="# ", subsequent_indent="#   ")
