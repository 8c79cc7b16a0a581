"""A plugin that writes each report as a line of JSON."""

import json
import os


class Recorder:
    def pytest_runtest_logreport(self, report):
        outcome = report.outcome
        if hasattr(report, "wasxfail"):
            outcome = "xfailed" if report.skipped else "xpassed"
        record = {
            "file": report.nodeid.partition("::")[0],
            "name": report.nodeid.rpartition("::")[2],
            "when": report.when,
            "outcome": outcome,
            "text": report.longreprtext,
            "reason": getattr(report, "wasxfail", ""),
            "sections": "".join(f"{title}\n{text}" for title, text in report.sections),
            "seconds": report.duration,
        }
        with open(os.environ["RECORD"], "a") as file:
            file.write(json.dumps(record) + "\n")


def pytest_configure(config):
    if not (hasattr(config, "workerinput") or config.pluginmanager.has_plugin("c10d-worker")):
        config.pluginmanager.register(Recorder())
