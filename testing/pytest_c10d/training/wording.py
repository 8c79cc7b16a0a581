"""The report of a run that does not train like its reference."""

import math
from collections.abc import Sequence

from ..diagnosis import tables
from .differences import Difference, Kind
from .pairing import listed
from .steps import Step

_MOST_ROWS = 5
_LARGE_DRIFT = 1e-3
_ALONE = (
    "The ranks made no distributed call, so each has trained alone. On a CPU, accelerate and "
    "Trainer must be told to use it."
)
_IGNORE = "To leave it out, name it in ignore=."
# For each kind: what is so, and what usually causes it.
_WORDS: dict[Kind, tuple[str, str]] = {
    "no steps": (
        "{what} took no optimizer steps, so there is nothing to compare",
        "Steps are seen in subclasses of torch.optim.Optimizer, in the ranks' own processes.",
    ),
    "step counts": ("the runs took unequal counts of steps", ""),
    "idle ranks": (
        "the ranks took unequal counts of steps: {what}",
        "Look for a step that is skipped by each rank's own loss, or for shares of unequal length.",
    ),
    "one side": (
        "a parameter is on one side only: {what}",
        "It may be frozen, missing from the optimizer, or named otherwise. An optimizer that is "
        f"made before fully_shard holds parameters that the model no longer has. {_IGNORE}",
    ),
    "sharded by hand": (
        "a tensor seems to be sharded by hand: {what}",
        f"Only a DTensor says how its pieces join. {_IGNORE}",
    ),
    "shapes": (
        "the shapes differ: {what}",
        f"The models differ, or the program shards this tensor by hand. {_IGNORE}",
    ),
    "not finite": ("{what}", "Runs that have diverged cannot be compared."),
    "no gradients": (
        "every gradient of the reference is zero or missing, so nothing was compared",
        "Look for a missing backward(), a zero_grad() before the step, or too wide an ignore=.",
    ),
    "replicas": (
        "replicas disagree with each other: {what}",
        "Usual causes: a forward pass through the module inside the wrapper, a step under no_sync, "
        "a missing all_reduce, or something that only one rank has loaded or changed.",
    ),
    "first weights": (
        "the weights differ before the first step",
        "Seed them alike with torch.manual_seed, or load them from one file. Each launch and each "
        "rank has a seed of its own.",
    ),
    "weights": (
        "the weights have changed since the last step, and not as the reference's did",
        "After a resume, this means that they were not saved or not loaded whole.",
    ),
    "factor": ("every gradient is {factor} the reference's", ""),
    "own factors": (
        "all gradients differ, from equal weights, each by a factor of its own",
        "That usually means clipping by the norm of a stage or a shard, and not of the model.",
    ),
    "some gradients": (
        "only these parameters' gradients differ: {names}",
        "Look at how they are reduced, and at the layers between them and those that agree. "
        "Tied weights and tensor-parallel layers each need a reduction of their own.",
    ),
    "all gradients": (
        "all gradients differ, from equal weights",
        "Look at the data and the loss: samples that are duplicated, dropped or shuffled "
        "otherwise, or a mean over a count that differs by rank.",
    ),
    "incomparable": (
        "the runs cannot be compared: {what}",
        "In training mode, Dropout and BatchNorm give other results on another number of ranks. "
        "Set the rate to 0, or call eval() on the module.",
    ),
    "settings": (
        "the gradients agree, and the optimizer's rate or another setting does not: {what}",
        "Look for a scheduler that a resume has not restored, or that goes by the number of ranks.",
    ),
    "state": (
        "the gradients agree, and the optimizer's state does not: {what}",
        "After a resume, this means that the state was not saved or not loaded.",
    ),
    "update": (
        "the gradients and the optimizer's state agree, and the new weights do not",
        "Look for an optimizer that takes a norm or a matrix function of its own shard alone.",
    ),
}


def describe(found: Difference, run: Sequence[Step], reference: Sequence[Step]) -> str:
    headline, advice = _WORDS[found.kind]
    factor = "" if found.factor is None else f"{_short(found.factor)}x"
    names = listed([row.name for row in found.rows])
    headline = headline.format(what=found.what, factor=factor, names=names)
    parts = [f"step {found.step}: {headline}." if found.step else f"{headline}."]
    if found.rows:
        parts.append(_table(found))
    if found.line:
        parts.append(f"Step {found.step} is at {tables.source_line(found.line)}")
    notes = [_ALONE if any(step.is_alone for step in (*run, *reference)) else "", advice]
    if found.step:
        notes += _particulars(found, run[found.step - 1], reference[found.step - 1])
    if len(run) != len(reference) and run and reference:
        notes.append(f"This run took {len(run)} steps, and the reference {len(reference)}.")
    return "\n\n".join([*parts, " ".join(filter(None, notes))])


def _particulars(found: Difference, ours: Step, theirs: Step) -> list[str]:
    notes = []
    if found.kind == "first weights" and found.what:
        notes.append(f"Here {found.what}. If a tensor is sharded by hand, name it in ignore=.")
    is_marginal = found.tolerance and found.rows[0].error < 3 * found.tolerance
    if is_marginal and found.drift > _LARGE_DRIFT:
        notes.append(
            f"Rounding had already taken the weights {found.drift:.1g} apart, which may be the "
            "whole cause. Compare fewer steps, or in float32."
        )
    if found.factor is not None:
        if found.kind != "factor":
            notes.append(f"Each is {_short(found.factor)}x the reference's.")
        notes.append(_meaning(found.factor, ours.size / theirs.size))
    if found.kind == "all gradients" and ours.size != theirs.size:
        notes.append("If the batch size is each rank's own, the runs have other global batches.")
    if found.kind in ("some gradients", "all gradients", "own factors"):
        random = (text for text in ours.obstacles | theirs.obstacles if "random" in text)
        if text := next(random, None):
            notes.append(f"Also, {text}: seed the generators, and restore their state on a resume.")
    return notes


def _meaning(factor: float, size_ratio: float) -> str:
    def is_near(value: float) -> bool:
        return value != 1 and math.isclose(factor, value, rel_tol=0.02)

    if factor == 0:
        return "They are zero or missing: look for a zero_grad() between backward() and the step."
    if is_near(size_ratio):
        return "That is the ratio of the world sizes, which usually means a sum in place of a mean."
    if is_near(1 / size_ratio):
        return (
            "That is one over the ratio of the world sizes: DDP and FSDP average over ranks, so "
            "the loss must be a mean too, and only once."
        )
    if is_near(round(factor)) or is_near(1 / (round(1 / factor) or 1)):
        return (
            "A whole ratio usually means a sum where a mean is due, or the reverse: over "
            "accumulated batches, a pipeline's microbatches, or one dimension of a mesh."
        )
    return (
        "Such a factor usually means clipping by a wrong norm, or a loss that is divided by a "
        "wrong count."
    )


def _table(found: Difference) -> str:
    has_ratios = not math.isnan(found.rows[0].ratio)
    rows = [(row.name, f"{row.error:.2g}", f"{_short(row.ratio)}x") for row in found.rows]
    cells = [row[: 2 + has_ratios] for row in [("parameter", "difference", "norm"), *rows]]
    allowed = f"\nA difference of {found.tolerance:.2g} is allowed." if found.tolerance else ""
    return tables.aligned(cells, _MOST_ROWS) + allowed


def _short(factor: float) -> str:
    """With as many digits as it takes to tell it from 1."""
    return f"{factor:.{3 if abs(factor - 1) > 0.05 or abs(factor - 1) < 1e-5 else 5}g}"
