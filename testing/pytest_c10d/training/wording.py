"""The report of a run that does not train like its reference."""

import math
from collections.abc import Sequence

from ..diagnosis import tables
from ..verdict.processes import HOW_TO_FORM_A_WORLD
from . import samples
from .differences import Difference, Kind
from .pairing import listed
from .records import Change, Terms
from .steps import Step

_MOST_ROWS = 5
_LARGE_DRIFT = 1e-3
NOT_COMPARED = "not compared: "
_OTHER_ARGUMENTS = "The command's --like-args gives the reference further arguments of its own."
_IGNORE = "To leave it out, name it in ignore= or --ignore."
# Each kind of difference has a headline, and advice on what usually causes it.
_WORDS: dict[Kind, tuple[str, str]] = {
    "no steps": (
        "{what} took no optimizer steps, so there is nothing to compare",
        "Steps are seen in subclasses of torch.optim.Optimizer, in the ranks' own processes. A "
        "script that has found a finished checkpoint takes none: move that away.",
    ),
    "no world": ("{what}, so nothing distributed ran", HOW_TO_FORM_A_WORLD),
    "no reference": (
        "the reference did not run to its end",
        "The program may need more ranks, so choose another size for the reference. Or it counts "
        f"on its own batch size. {_OTHER_ARGUMENTS}",
    ),
    "all noise": (
        "no gradient could be told from rounding",
        "Compare from the first step on, or in float32.",
    ),
    "twins": (
        "{what}",
        "They repeat each other's work. Give the DataLoader a DistributedSampler, or divide the "
        "data among the ranks in another way.",
    ),
    "repeats": (
        "the ranks train on each other's samples: {what} samples are repeats",
        "Each rank seems to go through all of the data in an order of its own. Give the DataLoader "
        "a DistributedSampler, with the same seed on every rank.",
    ),
    "samples": (
        "the runs saw other samples: {what}",
        "Both must see the same global batch. Have all ranks draw it from one seed, and each take "
        "its part. After a resume, look for a loader that has not been set to where it was. "
        f"{_OTHER_ARGUMENTS}",
    ),
    "by the batch": (
        "the schedule may go by the batch size, which was changed in the reference: {what}",
        "That is a fault unless the script means it. Give the reference the global batch yourself. "
        f"{_OTHER_ARGUMENTS}",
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
    "diverged": (
        "{what}",
        "Runs that have diverged cannot be compared. Take fewer steps, or a lower rate.",
    ),
    "not finite": ("{what}", "Look for a division by a count that is 0 on one rank."),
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
    "first replicas": (
        "the weights differ before the first step",
        "Each rank has a seed of its own. Seed them alike, or broadcast the weights. If a tensor "
        f"is sharded by hand, its pieces cannot be joined. {_IGNORE}",
    ),
    "last weights": (
        "the weights have changed after this last step, and not as the reference's did",
        "Look at what the program does to them once it has trained, such as a final averaging.",
    ),
    "others": (
        "state outside the optimizer has not changed as the reference's did: {names}",
        "Look for a buffer or an average that is not updated or reduced on several ranks, or that "
        f"a resume has not loaded. {_IGNORE}",
    ),
    "weights": (
        "the weights have changed since the last step, and not as the reference's did",
        "After a resume, this means that they were not saved or not loaded whole. Otherwise look "
        "at what changes them between steps, such as a decay that is written by hand.",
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
        "Look at the loss and its targets, as for a mean over a count that differs by rank.",
    ),
    "incomparable": (
        "the runs cannot be compared: {what}",
        "That gives other results on another number of ranks. run_ranks.compare and --like turn "
        "dropout and batch statistics off. Anything else must be drawn for the global batch, from "
        "one seed.",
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


_CHANGES: dict[Change, str] = {
    "dropout": "dropout is off",
    "draws": "the model's calls of rand, randn and bernoulli give their means",
    "batch norm": "BatchNorm uses its running statistics",
    "loss scale": "GradScaler starts at a low scale",
    "order": "the reference shuffles as this run did",
}


def changes(terms: Terms, firsts: Sequence[Step]) -> list[str]:
    """Returns a phrase for each change that was made to two runs, given the first step of each."""
    told = ["both runs start from the same seeds"]
    if terms.shares_seeds:
        told = ["all ranks of both runs start from one seed, and each sample has its own"]
    if terms.batch_factor != 1:
        told.append(f"the reference's batch size is {terms.batch_factor}x the script's")
    if terms.rate_factor != 1:
        told.append(f"its learning rate is {terms.rate_factor:.3g}x, as that of this run is")
    told += (text for one, text in _CHANGES.items() if any(one in it.changes for it in firsts))
    return [*told, "the files that they write are thrown away"]


def reason(found: Difference) -> str:
    """Returns the headline of a difference, without the number of its step."""
    factor = "" if found.factor is None else f"{_short(found.factor)}x"
    names = listed([row.name for row in found.rows])
    return _WORDS[found.kind][0].format(what=found.what, factor=factor, names=names)


def describe(found: Difference, run: Sequence[Step], reference: Sequence[Step]) -> str:
    """Returns the whole report of a difference: its headline, table, source line and advice."""
    parts = [f"step {found.step}: {reason(found)}." if found.step else f"{reason(found)}."]
    if found.kind == "no reference":
        parts.append(found.what)
    if found.rows:
        parts.append(_table(found))
    if found.line:
        parts.append(f"Step {found.step} is at {tables.source_line(found.line)}")
    notes = [found.note, _WORDS[found.kind][1]]
    if found.kind != "no world" and any(step.is_alone for step in (*run, *reference)):
        notes.insert(0, "The ranks made no distributed call, so each has trained alone.")
    if found.step and reference:
        notes += _particulars(found, run[found.step - 1], reference[found.step - 1])
    if len(run) != len(reference) and run and reference:
        notes.append(f"This run took {len(run)} steps, and the reference {len(reference)}.")
    return "\n\n".join([*parts, " ".join(filter(None, notes))])


def _particulars(found: Difference, ours: Step, theirs: Step) -> list[str]:
    """Returns the sentences of advice that depend on the step in which the runs differ."""
    notes = []
    if found.kind == "first replicas":
        notes.append(f"Here {found.what}.")
    if found.kind in ("weights", "last weights", "others"):
        notes.append("The table compares each run's own change.")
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
    if found.kind == "all gradients" and not (samples.shares(ours) and samples.shares(theirs)):
        notes.append("No module was called with the samples, so those may differ too.")
    if found.kind in ("some gradients", "all gradients", "own factors"):
        random = (text for text in ours.obstacles | theirs.obstacles if "random" in text)
        if text := next(random, None):
            notes.append(f"Also, {text}: seed the generators, and restore their state on a resume.")
    return notes


def _meaning(factor: float, size_ratio: float) -> str:
    """Returns the usual cause of a factor between gradients, given the ratio of the world sizes."""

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
    """Formats a factor with as many digits as it takes to tell it from 1."""
    digits = 3 if abs(factor - 1) > 0.05 or abs(factor - 1) < 1e-5 else 5
    return f"{factor:.{digits}g}"
