"""The JUnit report, for a CI system's list of tests.

It shows a failure exactly if the run fails.
"""

from xml.etree import ElementTree

from . import wording
from .records import Result, Run

_WHOLE_RUN = "the run as a whole"


def render(run: Run) -> str:
    name = ", ".join(run.backends) + wording.narrowing(run)
    suite = _element(None, "testsuite", name=name, time=run.seconds, timestamp=run.started)
    properties = _element(suite, "properties")
    for key, value in {**run.environment, "command": " ".join(run.command)}.items():
        _element(properties, "property", name=key, value=value)
    for test in run.tests:
        _add_test(suite, test, run)
    # A problem of the whole run, such as a missing shard, is in no test's entry, so it gets one.
    why = wording.problems(run)
    if not why and run.verdict == "empty":
        why = [wording.headline(run)]
    if why:
        case = _element(suite, "testcase", classname="c10d", name=_WHOLE_RUN)
        _element(case, "error", message=" ".join(why))
    suite.set("tests", str(len(suite.findall("testcase"))))
    for tag, total in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_test(suite: ElementTree.Element, test: Result, run: Run) -> None:
    function, bracket, parameters = test.id.partition("[")
    owner, _, name = function.rpartition("::")
    classname = owner.replace(".py::", ".").removesuffix(".py").replace("::", ".")
    case = _element(
        suite, "testcase", classname=classname, name=name + bracket + parameters, time=test.seconds
    )
    change = run.baseline and run.baseline.regressions.get(test.id)
    if run.is_excused(test):
        told = _element(case, "skipped", type="excused", message=f"excused: {test.message}")
    elif test.outcome == "failed":
        told = _element(case, "failure", type=test.state, message=test.message or test.state)
    elif change:
        told = _element(case, "failure", type=test.state, message=wording.transition(change))
    elif test.outcome != "passed":
        told = _element(case, "skipped", type=test.outcome, message=test.reason or test.outcome)
    else:
        return
    told.text = wording.visible(test.detail or "")


def _element(
    parent: ElementTree.Element | None, tag: str, **attributes: object
) -> ElementTree.Element:
    """Returns a new element with its attributes made safe for XML, added to `parent` if any."""
    made = ElementTree.Element(tag, {key: wording.visible(it) for key, it in attributes.items()})
    if parent is not None:
        parent.append(made)
    return made
