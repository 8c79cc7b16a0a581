"""Random scripts on real ranks, against a model of the table in docs/writing-tests.md.

SCRIPTS=1000 draws that many, and SCRIPTS_SEED other ones.
"""

import json
import os
import random

COUNT = int(os.environ.get("SCRIPTS", "30"))
SEED = int(os.environ.get("SCRIPTS_SEED", "0"))
PHASES = ("setup", "call", "teardown")
MISDEEDS = ("KeyError", "ValueError", "skip", "xfail", "crash", "os._exit", "sys.exit", "hang")
RAISES = ([], [], ["KeyError"], ["RankCrash"], ["RankHang"], ["KeyError", "RankCrash", "RankHang"])
LATE = 3
"""Longer than peers are waited for once a test has failed."""
SLACK = 4


def is_expected(action, xfail):
    if action == "xfail":
        return True
    if xfail is None or action in ("pass", "skip"):
        return False
    if action in ("KeyError", "ValueError"):
        return not xfail["raises"] or action in xfail["raises"]
    return ("RankHang" if action == "hang" else "RankCrash") in xfail["raises"]


def outcome_of_phase(actions, phase, xfail):
    misdeeds = [action for action in actions if action != "pass"]
    if not misdeeds:
        is_marked = phase == "call" and xfail is not None
        return ("failed" if xfail["strict"] else "xpassed") if is_marked else "passed"
    if set(actions) == {"skip"}:
        return "skipped"
    return "xfailed" if all(is_expected(action, xfail) for action in misdeeds) else "failed"


def model(script):
    """The first outcome that is not a pass, unless some phase fails."""
    alive, outcomes = script["ranks"], []
    for phase in PHASES:
        if phase == "call" and outcomes != ["passed"]:
            continue
        actions = [action if when == phase else "pass" for action, when, _ in alive]
        outcomes.append(outcome_of_phase(actions, phase, script["xfail"]))
        alive = [r for r in alive if not (r[1] == phase and r[0] in ("crash", "os._exit"))]
    if "failed" in outcomes:
        return "failed"
    return next((outcome for outcome in outcomes if outcome != "passed"), "passed")


def draw(chance):
    xfail = {"raises": chance.choice(RAISES), "strict": chance.random() < 0.3}
    xfail = xfail if chance.random() < 0.7 else None
    # Mostly what the mark expects, since a false green hides among those.
    expected = [action for action in MISDEEDS if is_expected(action, xfail)]

    def draw_rank():
        action = chance.choice(chance.choices([["pass"], expected, MISDEEDS], [4, 4, 2])[0])
        return action, chance.choices(PHASES, [1, 3, 1])[0], LATE * (chance.random() < 0.15)

    size = chance.randint(2, 4)
    ranks = [draw_rank() for _ in range(size)]
    if chance.random() < 0.15:
        ranks = [(chance.choice(["pass", "skip"]), *ranks[0][1:])] * size
    hangs = any(action == "hang" for action, _, _ in ranks)
    late_phases = {when for _, when, delay in ranks if delay}
    return {
        "ranks": ranks,
        "xfail": xfail,
        "meeting": chance.choice([None, "barrier", "barrier", "store"]),
        "isolation": chance.choice(["process", "group", "none"]),
        "timeout": LATE * len(late_phases) + SLACK if hangs else 120,
    }


def test_outcomes_are_those_of_the_model(project):
    chance = random.Random(SEED)
    scripts = [draw(chance) for _ in range(COUNT)]
    project.add("scripted").write("scripts.json", json.dumps(scripts))
    # The scripts mostly sleep, so several workers pay off on any machine.
    process = project.start("-n", str(min(2 + COUNT // 30, 6)), "--maxschedchunk=1")
    run = project.finish(process, seconds=600 + 3 * COUNT)

    assert len(run.results) == COUNT, run.output
    for number, script in enumerate(scripts):
        result = run[f"test_{number}"]
        assert result.outcome == model(script), f"{number}: {script}\n{result.text}"
    assert run.status == ("failed" in map(model, scripts))
