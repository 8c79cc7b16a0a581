"""The command line of `c10d-test`."""

import argparse
import io
import os
import secrets
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from ..backends import registry
from ..errors import Misuse, StartError
from ..launch.torchrun_env import is_follower
from ..marks import options
from ..report import environment, wording
from . import check, discover, doctor, fuzz
from .plugin import Target

_BACKEND = "a name, or module:ATTRIBUTE holding a Backend"
_LOG_WIDTH = 180


def main(argv: Sequence[str] | None = None) -> int:
    given, rest = _parser().parse_known_args(argv)
    # As with `python -m`, so that a description or setup hook may lie in the current folder.
    sys.path.insert(0, os.getcwd())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A backend's message may hold what the console's code page lacks.
            stream.reconfigure(errors="backslashreplace")
    # A cancelled CI job then leaves its reports too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(_dispatch(given, rest))
    except (Misuse, StartError) as error:
        print(f"ERROR: {wording.visible(error)}", file=sys.stderr)
        return int(pytest.ExitCode.USAGE_ERROR)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return int(pytest.ExitCode.INTERRUPTED)


def _dispatch(given: argparse.Namespace, rest: list[str]) -> int:
    target = Target(given.backend or "", registry.join_setups(" ".join(given.setup)) or None, rest)
    if given.command == "check":
        return check.run(_console(), target, given.only, given.report)
    if given.command == "discover":
        return discover.run(_console(stderr=True), target, given.output)
    if given.command == "fuzz":
        seed = secrets.randbelow(10**6) if given.seed is None else given.seed
        return fuzz.run(_console(), target, given.seconds, seed)
    return doctor.run(_console(), target)


def seconds(text: str) -> float:
    if not options.is_seconds(value := float(text)):
        raise argparse.ArgumentTypeError(options.SECONDS_WANTED)
    return value


def _console(*, stderr: bool = False) -> Console:
    is_log = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        quiet=is_follower(),
        width=_LOG_WIDTH if is_log and "COLUMNS" not in os.environ else None,
        force_interactive=False if is_log or os.environ.get("CI") else None,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="c10d-test", description="Test a torch.distributed backend.", allow_abbrev=False
    )
    version = environment.versions()["pytest_c10d"]
    parser.add_argument("--version", action="version", version=f"pytest-c10d {version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str, **backend: Any) -> Callable[..., object]:
        epilog = "Other arguments, after BACKEND, go to pytest: -k, -x, -n, -v, --c10d-start, ..."
        command = commands.add_parser(name, help=text, description=text, epilog=epilog)
        command.allow_abbrev, option = False, command.add_argument
        option("backend", metavar="BACKEND", help=backend.pop("help", _BACKEND), **backend)
        option("--setup", **_several("MODULE[:FUNC]", "import or call this in each rank first"))
        return option

    option = add("check", "run the conformance suite")
    option("--report", **_several("FILE", "write a report, as .json, .html or .md"))
    option("--only", **_several("CLASS::TEST", "run this test, and show its detail"))
    option = add("discover", "find out what a backend supports, and print a test file for it")
    option(
        "-o", "--output", metavar="FILE", type=Path, help="write the file here, if there is none"
    )
    option = add("fuzz", "search for calls that a backend gets wrong, and write them as a test")
    option("--seconds", metavar="N", type=seconds, default=60.0, help="how long (default: 60)")
    option("--seed", metavar="N", type=int, help="repeat a search (default: a new one)")
    why = "say what can run on this machine, and why the rest cannot"
    add("doctor", why, nargs="?", help="try only this backend")
    return parser


def _several(metavar: str, text: str) -> dict[str, Any]:
    return {"metavar": metavar, "action": "append", "default": [], "help": f"{text}; repeatable"}
