"""Runs a workload under pytest in a new process, and gives its timings."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parent / "workloads"
PLUGINS = ("pytest_c10d", "xdist", "hypothesispytest")
"""What a project has that has installed this package and Hypothesis."""
NEUTRAL = (
    *(f"--confcutdir={WORKLOADS}", "-c", WORKLOADS / "pytest.ini"),
    *("-p", "no:cacheprovider", "-p", "no:randomly"),
)
LIMIT_SECONDS = 3600


@dataclass
class Timings:
    seconds: float
    tests: dict
    resources: list
    peak_memory: int

    def each_further(self, first=0, last=None):
        """Seconds per test, from the end of one test to the end of a later one."""
        ends = [test["ended"] for test in self.tests.values()][first:last]
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def with_outcome(self, outcome):
        return [name for name, test in self.tests.items() if test["outcome"] == outcome]

    def recorded(self, name):
        properties = (entry for test in self.tests.values() for entry in test["properties"])
        return [value for key, value in properties if key == name]


def python(*args, folder, **variables):
    env = {"OMP_NUM_THREADS": "1", **os.environ, **{k: str(v) for k, v in variables.items()}}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(WORKLOADS), env.get("PYTHONPATH")]))
    # Both sides get cached bytecode.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    if not env.get("ALL_PLUGINS"):
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        env["PYTEST_ADDOPTS"] = " ".join(f"-p {name}" for name in PLUGINS)
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=LIMIT_SECONDS,
    )
    if done.returncode:
        sys.exit(f"{args} failed:\n{done.stdout[-5000:]}{done.stderr[-5000:]}")
    return done.stdout


def timed(*args, **variables):
    with tempfile.TemporaryDirectory() as folder:
        clock = Path(folder, "clock.json")
        begun = time.perf_counter()
        python(*args, "-q", "-p", "clock", folder=folder, CLOCK=clock, **variables)
        return Timings(time.perf_counter() - begun, **json.loads(clock.read_text()))


def _pytest(workload, *args, only=(), **variables):
    path = (WORKLOADS / workload).resolve()
    chosen = [f"{path}::{name}" for name in only] or [path]
    return timed("-m", "pytest", *NEUTRAL, *chosen, *args, **variables)


def ours(workload, *args, **variables):
    return _pytest(workload, *args, **variables)


def torchs(workload, *args, **variables):
    return _pytest(workload, *args, **variables)
