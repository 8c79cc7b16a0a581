"""Runs the suites in scenarios/ under a real pytest, in a process of its own."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).parent / "scenarios"
RUN_SECONDS = 1500 if sys.platform == "win32" else 600
STARTS = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]
FEW_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_c10d.plugin,xdist.plugin",
}
READ_AT_START = ("PYTHON", "TORCH_", "LD_", "LC_", "LANG")


def plugins(shuffle):
    return ["-p", "recorder", *([] if shuffle else ["-p", "no:randomly"])]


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


class ForkServer:
    """This end of scenarios/fork_server.py."""

    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, SCENARIOS / "fork_server.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            bufsize=0,
        )

    def run(self, **request):
        """Gives the exit status."""
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        pid, has_ended = int(self.process.stdout.readline()), False
        try:
            has_ended = bool(select.select([self.process.stdout], [], [], RUN_SECONDS)[0])
        finally:
            if not has_ended:
                os.kill(pid, signal.SIGKILL)
            status = int(self.process.stdout.readline())
        assert has_ended, f"{request['args']} took over {RUN_SECONDS} s"
        return status


class Project:
    def __init__(self, folder, temp, server):
        self.folder = folder
        self.temp = temp
        self.server = server
        self.plugins = FEW_PLUGINS
        self.write("pytest.ini", "[pytest]\n")
        shutil.copy(SCENARIOS / "recorder.py", temp)

    def with_all_plugins(self):
        """As they are installed. Loading them is a fifth of a small run."""
        self.plugins = {}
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

    def start(self, *args, env=None, runner=(), shuffle=False):
        """In a new interpreter, which has not imported torch as `run`'s may have."""
        return self.python(*runner, "-m", "pytest", *plugins(shuffle), *args, env=env)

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

    def run(self, *args, env=None, runner=(), shuffle=False):
        """`runner` are the arguments of Python that come before `-m pytest`."""
        return self.module(*runner, "-m", "pytest", *plugins(shuffle), *args, env=env)

    def c10d_test(self, *args, env=None):
        return self.module("-m", "pytest_c10d", *args, env=env)

    def read(self, name):
        text = (self.folder / name).read_text(encoding="utf-8")
        return json.loads(text) if name.endswith(".json") else text

    def module(self, *args, env=None):
        """Runs `python -m ...`, where possible in a process that has imported torch already."""
        is_read_at_start = any(name.startswith(READ_AT_START) for name in env or ())
        if self.server is None or args[0] != "-m" or is_read_at_start:
            return self.finish(self.python(*args, env=env))
        (self.temp / "reports.jsonl").write_text("")
        output = self.folder.with_name("output")
        status = self.server.run(
            module=args[1],
            args=list(map(str, args[2:])),
            folder=str(self.folder),
            env=self.environment(env),
            output=str(output),
        )
        return Run(status, output.read_text("utf-8", "replace"), self._results())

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


@pytest.fixture(scope="session")
def fork_server():
    if sys.platform != "linux":
        yield None
        return
    server = ForkServer()
    with server.process:
        yield server


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, fork_server):
    def make(name="project"):
        root = tmp_path_factory.mktemp("run")
        (root / name).mkdir()
        (root / "temp").mkdir()
        return Project(root / name, root / "temp", fork_server)

    return make


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture(scope="module", params=STARTS)
def start(request):
    return f"--c10d-start={request.param}"
