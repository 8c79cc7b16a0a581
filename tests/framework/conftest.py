"""Runs the suites in scenarios/ under a real pytest, in a process of its own."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pytest_c10d.launch.workspace import load_seed

SCENARIOS = Path(__file__).parent / "scenarios"
RUN_SECONDS = 1500 if sys.platform == "win32" else 600
STARTS = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]
FEW_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_c10d.plugin,xdist.plugin",
}
READ_AT_START = ("PYTHON", "TORCH_", "LD_", "LC_", "LANG")


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@dataclass
class Result:
    file: str
    outcome: str = "passed"
    when: str = "call"
    text: str = ""
    last_text: str = ""
    reason: str = ""
    sections: str = ""
    seconds: dict = field(default_factory=dict)


@dataclass
class Run:
    status: int
    output: str
    results: dict

    def __getitem__(self, name):
        """The result of the one test with this name, with or without its parameters."""
        found = [r for test, r in self.results.items() if name in (test, test.partition("[")[0])]
        assert len(found) == 1, f"{name} is not once among {list(self.results)}\n{self.output}"
        return found[0]

    def outcomes(self):
        return {name: result.outcome for name, result in self.results.items()}

    def outcomes_in(self, file):
        return {result.outcome for result in self.results.values() if result.file == file}

    def assert_all_passed(self, count=None):
        assert set(self.outcomes().values()) == {"passed"}, self.output
        assert count in (None, len(self.results)), self.output
        assert self.status == 0, self.output


class Forked:
    """A run that scenarios/fork_server.py has forked, with as much of `Popen` as the tests use."""

    def __init__(self, server, request):
        server.stdin.write(json.dumps(request).encode() + b"\n")
        self.answers, self.output = server.stdout, Path(request["output"])
        self.pid, self.returncode = int(self.answers.readline()), None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.poll(None)

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self.answers], [], [], seconds)[0]:
            self.returncode = int(self.answers.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout):
        assert self.poll(timeout) is not None, f"the run took over {timeout} s"
        return self.output.read_text("utf-8", "replace"), None


class Project:
    def __init__(self, folder, temp, fork):
        self.folder = folder
        self.temp = temp
        self.fork = fork
        self.plugins = FEW_PLUGINS
        self.is_warm = not os.environ.get("COLD")
        self.write("pytest.ini", "[pytest]\n")
        shutil.copy(SCENARIOS / "recorder.py", temp)

    def with_all_plugins(self):
        """As they are installed. Loading them is a fifth of a small run."""
        self.plugins = {}
        return self

    def with_cold_servers(self):
        """Each is a new interpreter, as a user's are. See scenarios/warm_server.py."""
        self.is_warm = False
        return self

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def add(self, *scenarios):
        for scenario in scenarios:
            shutil.copy(SCENARIOS / f"{scenario}.py", self.folder / f"test_{scenario}.py")
        return self

    def environment(self, extra=None):
        inherited = ("PYTEST_", "COV_CORE", "COVERAGE_", "EXPECTTEST_")
        env = {name: text for name, text in os.environ.items() if not name.startswith(inherited)}
        path = os.pathsep.join(filter(None, [str(self.temp), env.get("PYTHONPATH")]))
        temp = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(self.temp))
        record = str(self.temp / "reports.jsonl")
        ours = {"PYTHONPATH": path, "RECORD": record, "COLUMNS": "200", "PYTHONIOENCODING": "utf-8"}
        return env | temp | ours | self.plugins | (extra or {})

    def start(self, *args, env=None, runner=(), shuffle=False, cold=False):
        """`runner` are the arguments of Python that come before `-m pytest`."""
        plugins = ["-p", "recorder", *([] if shuffle else ["-p", "no:randomly"])]
        begin = self.python if cold else self.module
        return begin(*runner, "-m", "pytest", *plugins, *args, env=env)

    def module(self, *args, env=None):
        """Starts `python -m ...`, where possible in a process that has imported torch already."""
        is_read_at_start = any(name.startswith(READ_AT_START) for name in env or ())
        if self.fork is None or args[0] != "-m" or is_read_at_start:
            return self.python(*args, env=env)
        (self.temp / "reports.jsonl").write_text("")
        places = {"folder": str(self.folder), "output": str(self.folder.with_name("output"))}
        request = {"args": list(map(str, args[1:])), "env": self.environment(env), **places}
        return self.fork(request, self.is_warm)

    def python(self, *args, env=None):
        (self.temp / "reports.jsonl").write_text("")
        return subprocess.Popen(
            [sys.executable, *args],
            cwd=self.folder,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # What a shell starts in the background ignores SIGINT, and so do its children.
            preexec_fn=None if sys.platform == "win32" else heed_ctrl_c,
        )

    def finish(self, process, seconds=RUN_SECONDS):
        with process:
            try:
                output = process.communicate(timeout=seconds)[0]
            finally:
                process.kill()
        return Run(process.returncode, output, self._results())

    def run(self, *args, **options):
        return self.finish(self.start(*args, **options))

    def c10d_test(self, *args, env=None):
        return self.finish(self.module("-m", "pytest_c10d", *args, env=env))

    def read(self, name):
        text = (self.folder / name).read_text(encoding="utf-8")
        return json.loads(text) if name.endswith(".json") else text

    def _results(self):
        results = {}
        for line in (self.temp / "reports.jsonl").read_text().splitlines():
            report = json.loads(line)
            if report["when"] == "setup":
                results[report["name"]] = Result(report["file"])
            result = results[report["name"]]
            result.seconds[report["when"]] = report["seconds"]
            result.sections = report["sections"]
            if report["outcome"] != "passed" and (
                result.outcome == "passed" or report["outcome"] == "failed"
            ):
                result.outcome, result.when = report["outcome"], report["when"]
                result.text, result.reason = result.text + report["text"], report["reason"]
                result.last_text = report["text"]
        return results


def serving(name, *args, env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, "-u", SCENARIOS / name, *args], env=env, **pipes)


@pytest.fixture(scope="session")
def fork():
    """Forks a run from the server. That serves one at a time, so any earlier run is ended."""
    if sys.platform != "linux":
        yield None
        return
    env = os.environ | {"PYTHONIOENCODING": "utf-8"}
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with ExitStack() as stack:
        private, addresses = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for seed in (str(load_seed(0, 0, seat)) for seat in range(8)):
            addresses[seed], own = f"{private}/{seed}", one_thread | {"PYTHONHASHSEED": seed}
            warm = serving("warm_server.py", addresses[seed], env=env | own)
            stack.enter_context(warm).stdout.readline()
        server = stack.enter_context(serving("fork_server.py", env=env))
        last = stack.enter_context(ExitStack())

        def fork(request, is_warm):
            last.close()
            return last.enter_context(Forked(server, request | {"warm": is_warm and addresses}))

        yield fork


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, fork):
    def make(name="project"):
        root = tmp_path_factory.mktemp("run")
        (root / name).mkdir()
        (root / "temp").mkdir()
        return Project(root / name, root / "temp", fork)

    return make


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture(scope="module", params=STARTS)
def start(request):
    return f"--c10d-start={request.param}"
