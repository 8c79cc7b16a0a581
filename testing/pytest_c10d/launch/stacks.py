"""Turns a faulthandler dump into a traceback of the frames that a user cares about."""

import linecache
import re

_FRAME = re.compile(r'\s*File "(?P<path>.*)", line (?P<line>\S+) in (?P<function>.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U[0-9a-f]{8})")
_PLUMBING = re.compile(
    r"[\\/](_pytest|pluggy|pytest_c10d[\\/](rank|run_ranks|early|tracing|adopt|_compat))[\\/]"
    r"|[\\/]unittest[\\/]case\.py"
    r"|[\\/]c10d_logger\.py|pytest_c10d[\\/]unpatched\.py|^<frozen (runpy|importlib)|^<string>"
)


def tidy(dump: str) -> str:
    """Returns a dump's stacks as tracebacks, with the main thread first and no plumbing frames.

    Another thread is left out if its outermost frame is plumbing.
    """
    threads: list[list[re.Match[str]]] = []
    for line in dump.splitlines():
        if line.startswith(("Thread 0x", "Current thread 0x", "Stack (")):
            threads.append([])
        elif threads and (frame := _FRAME.match(line)):
            threads[-1].append(frame)
    # faulthandler lists the main thread last, and each thread's innermost call first.
    others = [frames for frames in threads[:-1] if frames and _format(frames[-1])]
    shown = [
        "".join(map(_format, reversed(frames))).rstrip()
        for frames in [*threads[-1:], *others[::-1]]
    ]
    return "\n  In another thread:\n".join(filter(None, shown))


def is_plumbing(path: str) -> bool:
    """Tells whether a file is part of the machinery that runs a test, such as pytest's source."""
    return bool(_PLUMBING.search(path))


def _format(frame: re.Match[str]) -> str:
    """Returns a frame as a traceback shows it, or an empty string for a plumbing frame."""
    path = frame["path"]
    if is_plumbing(path):
        return ""
    path = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), path)
    source = linecache.getline(path, int(frame["line"])) if frame["line"].isdecimal() else ""
    heading = f'  File "{path}", line {frame["line"]}, in {frame["function"]}\n'
    return heading + (f"    {source.strip()}\n" if source.strip() else "")
