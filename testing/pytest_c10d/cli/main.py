"""The command line of `c10d-test`."""

import argparse
import io
import os
import secrets
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
from rich.console import Console

from ..backends import registry
from ..errors import Misuse, StartError
from ..launch.torchrun_env import is_follower
from ..marks import options
from ..report import environment, wording
from . import check, discover, doctor, fuzz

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
    setup = registry.join_setups(" ".join(given.setup)) or None
    if given.command == "check":
        return check.run(_console(), given.backend, setup, given.only, given.report, rest)
    if given.command == "discover":
        return discover.run(_console(stderr=True), given.backend, setup, given.output, rest)
    if given.command == "fuzz":
        seed = secrets.randbelow(10**6) if given.seed is None else given.seed
        return fuzz.run(_console(), given.backend, setup, given.seconds, seed, rest)
    return doctor.run(_console(), given.backend, setup, rest)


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

    def add(name: str, text: str) -> argparse.ArgumentParser:
        epilog = "Other arguments, after BACKEND, go to pytest: -k, -x, -n, -v, --c10d-start, ..."
        command = commands.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        command.add_argument(
            "--setup",
            metavar="MODULE[:FUNC]",
            action="append",
            default=[],
            help="import or call this in each rank first; repeatable",
        )
        return command

    checking = add("check", "run the conformance suite")
    checking.add_argument("backend", metavar="BACKEND", help=_BACKEND)
    checking.add_argument(
        "--report",
        metavar="FILE",
        action="append",
        default=[],
        help="write a report, as .json, .html or .md; repeatable",
    )
    checking.add_argument(
        "--only",
        metavar="CLASS::TEST",
        action="append",
        default=[],
        help="run this test, and show its detail; repeatable",
    )
    discovering = add("discover", "find out what a backend supports, and print a test file for it")
    discovering.add_argument("backend", metavar="BACKEND", help=_BACKEND)
    discovering.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="write the file here, if there is none"
    )
    fuzzing = add("fuzz", "search for calls that a backend gets wrong, and write them as a test")
    fuzzing.add_argument("backend", metavar="BACKEND", help=_BACKEND)
    fuzzing.add_argument(
        "--seconds", metavar="N", type=seconds, default=60.0, help="how long (default: 60)"
    )
    fuzzing.add_argument(
        "--seed", metavar="N", type=int, help="repeat a search (default: a new one)"
    )
    doctoring = add("doctor", "say what can run on this machine, and why the rest cannot")
    doctoring.add_argument("backend", metavar="BACKEND", nargs="?", help="try only this backend")
    return parser
