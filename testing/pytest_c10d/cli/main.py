"""The command line of `c10d-test`."""

import argparse
import io
import os
import re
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
from . import check, discover, doctor, fuzz, report, run, run_arguments
from .plugin import Target

_BACKEND = "a name, or module:ATTRIBUTE holding a Backend"
_LOG_WIDTH = 180
_ENDING_SIGNALS = ("SIGTERM", "SIGHUP")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `c10d-test` with the given arguments, or `sys.argv`, and returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # As with `python -m`, so that a description or setup hook may lie in the current folder.
    sys.path.insert(0, os.getcwd())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A backend's message may hold characters that the console's code page lacks.
            stream.reconfigure(errors="backslashreplace")
    # These signals act like Ctrl-C, so that a cancelled CI job still writes its reports, and a
    # closed terminal leaves no recording behind.
    for number in (getattr(signal, name) for name in _ENDING_SIGNALS if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        if words[:1] == ["run"]:
            return int(run.run(_console(stderr=True), run_arguments.parse(words[1:])))
        return int(_dispatch(*_parser().parse_known_args(words)))
    except (Misuse, StartError) as error:
        print(f"ERROR: {wording.visible(error)}", file=sys.stderr)
        return int(pytest.ExitCode.USAGE_ERROR)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return int(pytest.ExitCode.INTERRUPTED)


def _dispatch(given: argparse.Namespace, rest: list[str]) -> int:
    """Runs any command but `run`. `rest` holds the arguments that argparse did not recognise."""
    if given.command == "report":
        if unknown := [word for word in rest if word.startswith("-")]:
            raise Misuse(f"report has no option {unknown[0]}")
        return report.run(_console(), [*given.files, *rest], given.baseline, given.report)
    if not (given.command == "doctor" or given.backend.strip()):
        raise Misuse("a backend's name cannot be empty")
    setup = registry.join_setups(" ".join(given.setup)) or None
    target = Target(given.backend or "", setup, getattr(given, "device", None), _in_full(rest))
    if given.command == "check":
        told = check.Options(given.only, given.report, given.baseline, given.quick, given.shard)
        return check.run(_console(), target, told)
    if given.command == "discover":
        return discover.run(_console(stderr=True), target, given.output)
    if given.command == "fuzz":
        seed = secrets.randbelow(10**6) if given.seed is None else given.seed
        return fuzz.run(_console(), target, given.seconds, seed)
    return doctor.run(_console(), target)


def _in_full(words: Sequence[str]) -> list[str]:
    """Returns the arguments with "c10d-" put back into any plugin option typed without it."""
    flags = {flag for flag, _, _ in options.listed()}
    longer = (f"--c10d-{word[2:]}" if word.startswith("--") else word for word in words)
    return [
        long if long.partition("=")[0] in flags else word
        for word, long in zip(words, longer, strict=True)
    ]


def seconds(text: str) -> float:
    """Parses the value of `--seconds`."""
    if not options.is_seconds(value := float(text)):
        raise argparse.ArgumentTypeError(options.SECONDS_WANTED)
    return value


def shard(text: str) -> tuple[int, int]:
    """Parses the value of `--shard`, such as "1/4", into the shard's number and the count."""
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard; they count from 1, as 1/4 to 4/4")
    return int(found[1]), int(found[2])


def device(text: str) -> str:
    """Parses the value of `--device`, which is a device type with no index."""
    if not text.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"give a device's type with no index, not {text!r}")
    return text.strip().lower()


def _console(*, stderr: bool = False) -> Console:
    """Returns a console that suits the output, which may be a terminal or a log."""
    is_log = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        quiet=is_follower(),
        width=_LOG_WIDTH if is_log and "COLUMNS" not in os.environ else None,
        force_interactive=False if is_log or os.environ.get("CI") else None,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="c10d-test",
        description="Test a torch.distributed backend or script.",
        allow_abbrev=False,
    )
    version = environment.versions()["pytest_c10d"]
    parser.add_argument("--version", action="version", version=f"pytest-c10d {version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str, **backend: Any) -> Callable[..., object]:
        epilog = "Other arguments, after BACKEND, go to pytest: -k, -x, -n, -v, --c10d-start, ..."
        command = commands.add_parser(name, help=text, description=text, epilog=epilog)
        command.allow_abbrev = False
        option = command.add_argument
        option("backend", metavar="BACKEND", help=backend.pop("help", _BACKEND), **backend)
        option("--setup", **_several("MODULE[:FUNC]", "import or call this in each rank first"))
        if name in ("check", "discover"):
            option("--device", metavar="TYPE", type=device, help="put the tensors on this device")
        return option

    def add_reports(option: Callable[..., object]) -> None:
        option("--report", **_several("FILE", "write a report, as .json, .html, .md or .xml"))
        option("--baseline", metavar="FILE", help="fail only on what is worse than in this report")

    option = add("check", "run the conformance suite")
    add_reports(option)
    option("--only", **_several("CLASS::TEST", "run this test, and show its detail"))
    option("--quick", action="store_true", help="run the tests that find most for their time")
    option("--shard", metavar="I/N", type=shard, help="run the Ith of N equal parts")
    text = "merge JSON reports, compare them with a baseline, and render them"
    option = commands.add_parser(
        "report", help=text, description=text, allow_abbrev=False
    ).add_argument
    option("files", metavar="FILE", nargs="+", help="a JSON report")
    add_reports(option)
    option = add("discover", "find out what a backend supports, and print a test file for it")
    option(
        "-o", "--output", metavar="FILE", type=Path, help="write the file here, if there is none"
    )
    option = add("fuzz", "search for calls that a backend gets wrong, and write them as a test")
    option("--seconds", metavar="N", type=seconds, default=60.0, help="how long (default: 60)")
    option("--seed", metavar="N", type=int, help="repeat a search (default: a new one)")
    why = "say what can run on this machine, and why the rest cannot"
    add("doctor", why, nargs="?", help="try only this backend")
    commands.add_parser("run", help=run_arguments.DESCRIPTION)
    return parser


def _several(metavar: str, text: str) -> dict[str, Any]:
    """Returns argparse's settings for an option that may be repeated."""
    return {"metavar": metavar, "action": "append", "default": [], "help": f"{text}; repeatable"}
