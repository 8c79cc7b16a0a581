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
READ_AT_START = ("PYTHON", "TORCH_", "LD_", "LC_", "LANG")


def plugins(shuffle):
    return ["-p", "recorder", *([] if shuffle else ["-p", "no:randomly"])]


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@dataclass
class Result:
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
        self.write("pytest.ini", "[pytest]\n")
        shutil.copy(SCENARIOS / "recorder.py", temp)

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
        return env | temp | ours | (extra or {})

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
        if runner:
            return self.finish(self.start(*args, env=env, runner=runner, shuffle=shuffle))
        return self._run_module("pytest", [*plugins(shuffle), *args], env)

    def c10d_test(self, *args, env=None):
        return self._run_module("pytest_c10d", args, env)

    def read(self, name):
        text = (self.folder / name).read_text(encoding="utf-8")
        return json.loads(text) if name.endswith(".json") else text

    def _run_module(self, module, args, env):
        # Python and torch read some variables only as they start.
        if self.server is None or any(name.startswith(READ_AT_START) for name in env or ()):
            return self.finish(self.python("-m", module, *args, env=env))
        (self.temp / "reports.jsonl").write_text("")
        output = self.folder.with_name("output")
        status = self.server.run(
            module=module,
            args=list(map(str, args)),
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
                results[report["name"]] = Result()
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
