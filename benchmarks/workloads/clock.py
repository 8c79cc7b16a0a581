"""A plugin that notes when each test ends, under any harness."""

import json
import os
import re
import time
from pathlib import Path

import psutil


def peak_memory():
    """In bytes, and 0 where the system does not tell."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s+(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0


class Clock:
    def __init__(self):
        self.tests = {}
        self.resources = []

    def pytest_runtest_logreport(self, report):
        test = self.tests.setdefault(report.nodeid, {"outcome": "passed", "seconds": 0})
        test.update(ended=time.perf_counter(), properties=report.user_properties)
        test["seconds"] += report.duration
        if not report.passed:
            test["outcome"] = report.outcome
        if report.when == "call" and len(self.tests) in (200, 2000) and os.name == "posix":
            process = psutil.Process()
            self.resources.append([process.num_fds(), len(process.children(recursive=True))])

    def pytest_sessionfinish(self):
        with open(os.environ["CLOCK"], "w") as file:
            found = {"tests": self.tests, "resources": self.resources, "peak_memory": peak_memory()}
            json.dump(found, file)


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("c10d-worker"):
        config.pluginmanager.register(Clock())
