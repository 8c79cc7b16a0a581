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
    """Returns the source of the test file.

    `partial` says why only some probes ran, and is empty if all of them ran.
    """
    command = target.command("discover")
    setup = target.setup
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
    description = []
    if partial:
        description.append(_comment(f"PARTIAL. {partial} More may be unsupported."))
    if defects:
        description.append(_comment(_DEFECTS))
        description += [_comment(f"- {defect}") for defect in defects]
    description += opening
    if setup:
        description.append("    setup=register,")
    description += [*_declarations(unsupported), ")"]
    inherited = source.replace(":", ".") if source and described.setup else None
    blocks = [
        "\n".join([_comment(f"Written by: {' '.join(command)}"), "", *imports]),
        *([_register(setup, inherited)] if setup else []),
        "\n".join(description),
        *(f"class {name}(common.{base}):\n    backend = BACKEND" for name, base in CHECKED.items()),
    ]
    return "\n\n\n".join(blocks) + "\n"


def _register(setup: str, inherited: str | None) -> str:
    """Returns the source of the function that runs the `--setup` hooks.

    `inherited` names the description that the file builds on, if that description has a setup of
    its own.
    """
    # The modules are imported inside the function, so that only ranks load them.
    lines = ["def register():"]
    for reference in setup.split(","):
        module, _, function = reference.partition(":")
        lines.append(f"    import {module}{'' if function else '  # noqa: F401'}")
        if function:
            lines += ["", f"    {module}.{function}()"]
    if inherited:
        # The inherited setup is a default argument, because an import inside the function may
        # have made its module's name a local variable.
        lines[0] = f"def register(described={inherited}.setup):"
        lines.append("    described()")
    return "\n".join(lines)


def _declarations(unsupported: Sequence[str]) -> list[str]:
    if not unsupported:
        return ["    unsupported=[],"]
    names = (f"        {json.dumps(name)}," for name in unsupported)
    return ["    # Every rank refused these with an error.", "    unsupported=[", *names, "    ],"]


def _comment(text: str) -> str:
    """Returns the text as a wrapped comment, in ASCII so that any console's encoding has it."""
    line = wording.one_line(text, 500).encode("ascii", "backslashreplace").decode()
    return textwrap.fill(line, _WIDTH, initial_indent="# ", subsequent_indent="#   ")
