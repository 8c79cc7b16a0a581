"""The command line of `c10d-test`."""

import argparse
from collections.abc import Sequence

from . import check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="c10d-test", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check", help="run the conformance suite; other arguments go to pytest", allow_abbrev=False
    )
    checking.add_argument("backend", help="a name, or module:ATTRIBUTE holding a Backend")
    checking.add_argument("--setup", metavar="MODULE[:FUNC]", help="registers the backend")
    checking.add_argument("--only", metavar="CLASS::TEST", help="run one test, by its full name")
    arguments, rest = parser.parse_known_args(argv)
    return check.run(arguments.backend, arguments.setup, arguments.only, rest)
