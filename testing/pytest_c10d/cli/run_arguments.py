"""The command line of `c10d-test run`, which also accepts torchrun's options."""

import argparse
import math
import os
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import Misuse
from ..marks import options

DESCRIPTION = "run a script on several ranks, as torchrun would, and say what goes wrong"
_USAGE = """c10d-test run [options] SIZE SCRIPT [ARGS ...]
       c10d-test run [options] --nproc-per-node N (SCRIPT | -m MODULE) [ARGS ...]"""
_EPILOG = (
    "The last line is PASSED, FAILED or NOT CHECKED, and the exit status 0, 1 or 5. torchrun's "
    "options for its rendezvous and its logs are accepted, and have no effect."
)
# The help shows these options of the plugin. The plugin's other options do not affect a script.
_APPLYING = (
    "pretend-gpus",
    "rules",
    "timeout",
    "diagnose",
    "shake",
    "variation",
    "seed",
    "setup",
    "report",
)
# These options of torchrun are accepted and ignored.
_WITHOUT_EFFECT = (
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
    "node-rank",
    "local-addr",
    "master-addr",
    "master-port",
    "max-restarts",
    "monitor-interval",
    "start-method",
    "role",
    "log-dir",
    "redirects",
    "tee",
    "local-ranks-filter",
)
_SHORT = {"redirects": ["-r"], "tee": ["-t"]}


class RunArguments(NamedTuple):
    """The parsed command line: which script to run, on how many ranks, and with which checks."""

    size: int
    script: str
    args: Sequence[str]
    is_a_module: bool
    nodes: int | None
    like: int | None
    like_args: Sequence[str]
    steps: int | None
    rtol: float | None
    ignore: Sequence[str]
    for_pytest: Sequence[str]

    @property
    def command(self) -> list[str]:
        """Returns the words of a command that repeats this run, up to the options for pytest."""
        chosen = [
            ("like", self.like),
            ("like-args", shlex.join(self.like_args) or None),
            ("nodes", self.nodes),
            ("steps", self.steps),
            ("rtol", self.rtol),
            *(("ignore", pattern) for pattern in self.ignore),
        ]
        typed = [f"--{name}={value}" for name, value in chosen if value is not None]
        return ["c10d-test", "run", *typed, *(["-m"] if self.is_a_module else [])]

    @property
    def operands(self) -> list[str]:
        """Returns the words that follow the options: the size, the script and its arguments."""
        return [str(self.size), self.script, *self.args]


def parse(words: Sequence[str]) -> RunArguments:
    """Parses the words after `c10d-test run`. Options may come before or after the size."""
    parser = _parser()
    given = argparse.Namespace()
    operands = _take_options(parser, words, given)
    size = None
    if operands and operands[0].lstrip("-").isdecimal() and not os.path.isfile(operands[0]):
        size, *rest = operands
        operands = _take_options(parser, rest, given)
    if not operands:
        parser.error("give a script, as in: c10d-test run 2 train.py")
    for name in ("like_args", "rtol", "ignore"):
        if getattr(given, name) not in (None, []) and not given.like:
            raise Misuse(f"--{name.replace('_', '-')} is for a comparison, so give --like too")
    script, *args = operands
    if not (given.module or os.path.isfile(script)):
        raise Misuse(f"there is no script at {script}")
    return RunArguments(
        size=_size(size, given),
        script=script,
        args=args,
        is_a_module=given.module,
        nodes=given.nodes,
        like=given.like,
        like_args=given.like_args,
        steps=given.steps,
        rtol=given.rtol,
        ignore=given.ignore,
        for_pytest=given.for_pytest,
    )


def count(text: str) -> int:
    """Parses a whole number from 1 up."""
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not {text!r}")
    return int(text)


def _size(typed: str | None, given: argparse.Namespace) -> int:
    """Returns the number of ranks, from SIZE if it was typed, or else from torchrun's options."""
    nodes = given.nodes or 1
    if typed is None:
        return int((given.nproc_per_node or 1) * nodes)
    if given.nproc_per_node:
        raise Misuse(f"give either the size {typed} or --nproc-per-node, and not both")
    try:
        size = count(typed)
    except argparse.ArgumentTypeError as error:
        raise Misuse(f"SIZE: {error}") from None
    if size % nodes:
        raise Misuse(f"--nodes {nodes} does not divide {size} ranks evenly")
    return size


def _take_options(
    parser: argparse.ArgumentParser, words: Sequence[str], given: argparse.Namespace
) -> list[str]:
    """Parses the leading options into `given`, and returns the words from the first operand on.

    The operands are taken as one list, because argparse would otherwise drop a "--" from them.
    """
    words = list(words)
    while "--like-args" in words[:-1]:
        # This option's value starts with a dash, and argparse accepts such a value only after "=".
        at = words.index("--like-args")
        if parser.parse_known_args(words[:at])[0].operands:
            break
        words[at : at + 2] = [f"--like-args={words[at + 1]}"]
    if unknown := parser.parse_known_args(words, given)[1]:
        raise Misuse(f"run has no option {unknown[0]}")
    return list(given.operands[1:] if given.operands[:1] == ["--"] else given.operands)


def _ranks_per_node(text: str) -> int:
    """Parses `--nproc-per-node`, which is a number, "auto", "cpu" or "gpu", as for torchrun."""
    kind = text.strip().lower()
    if kind not in ("auto", "cpu", "gpu"):
        return count(text)
    import torch

    if kind == "gpu" and not torch.cuda.device_count():
        raise argparse.ArgumentTypeError("this machine has no GPU, so give a number")
    return (kind != "cpu" and torch.cuda.device_count()) or os.cpu_count() or 1


def _nodes(text: str) -> int:
    """Parses `--nodes`, which is a number or an elastic job's MIN:MAX.

    Of such a range it takes the maximum, with which torchrun starts if it can.
    """
    return max(map(count, text.split(":", 1)))


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number from 0 up, such as 1e-3, not {text!r}")


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text, posix=os.name == "posix")
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None


class _ForPytest(argparse.Action):
    """The argparse action that saves one of the plugin's options, to be passed on to pytest."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        flag: str | None = None,
    ) -> None:
        namespace.for_pytest = [
            *namespace.for_pytest,
            f"{self.const}={values}" if self.metavar else self.const,
        ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "c10d-test run", _USAGE, DESCRIPTION, _EPILOG, allow_abbrev=False
    )
    parser.add_argument("operands", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def add(group: Any, *names: str, **settings: Any) -> None:
        """Adds an option with several names, of which the help shows only the first.

        Each name may also be typed with underscores for its dashes.
        """
        action = group.add_argument(*names[:1], **settings)
        spellings = {*names, *(name[:2] + name[2:].replace("-", "_") for name in names)}
        if others := sorted(spellings - {names[0]}):
            group.add_argument(
                *others, **settings | {"dest": action.dest, "help": argparse.SUPPRESS}
            )

    group = parser.add_argument_group("the launch")
    add(group, "--nproc-per-node", metavar="N", type=_ranks_per_node, help="ranks on each machine")
    text = "give the ranks the variables of N machines; also --nnodes"
    add(group, "--nodes", "--nnodes", metavar="N", type=_nodes, help=text)
    text = "the script is a module, as for python -m"
    add(group, "-m", "--module", dest="module", action="store_true", help=text)
    add(group, "--standalone", action="store_true", help="as it always is")
    add(group, "--steps", metavar="N", type=count, help="stop after N optimizer steps")
    for name in _WITHOUT_EFFECT:
        add(group, f"--{name}", *_SHORT.get(name, ()), help=argparse.SUPPRESS)
    group = parser.add_argument_group("comparing")
    add(group, "--like", metavar="N", type=count, help="compare its training with that on N ranks")
    text = "further arguments for the run on those N ranks"
    add(group, "--like-args", metavar='"ARGS"', type=_words, default=[], help=text)
    text = "allow this relative difference, in place of the measured noise"
    add(group, "--rtol", metavar="X", type=_tolerance, help=text)
    text = "leave out this parameter, buffer or module; repeatable"
    add(group, "--ignore", metavar="NAME", action="append", default=[], help=text)
    group = parser.add_argument_group("checks (each may also be spelt --c10d-...)")
    for flag, metavar, text in options.listed():
        name = flag.removeprefix("--c10d-")
        shown = "a deadline (default: none)" if name == "timeout" else text
        shown = shown.replace("(default: off)", "(default: training)")
        add(
            group,
            f"--{name}",
            flag,
            action=_ForPytest,
            const=flag,
            nargs=None if metavar else 0,
            metavar=metavar,
            dest="for_pytest",
            default=[],
            help=shown if name in _APPLYING else argparse.SUPPRESS,
        )
    return parser
