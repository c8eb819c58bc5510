"""Checks between the backward passes and the optimizer's step."""

from typing import Any

from parity.compare.fixes import fix
from parity.compare.numbers import apart
from parity.compare.pair import Difference, Pair, tensor_rows
from parity.compare.result import Finding
from parity.console import plural
from parity.trace.format import Record


def window(pair: Pair) -> Finding | None:
    counts = [len(side.update["micro"]) for side in pair.sides]
    if counts[0] == counts[1]:
        return None
    passes = plural(counts[0], "backward pass")
    evidence = f"{pair.a.label} makes this update from {passes}, and {pair.b.label} from {counts[1]}."
    finding = Finding("accumulation", evidence, fix("window", pair.b.framework), values=[["micro-batches", *counts]])
    if pair.a.updates > 1:
        finding.evidence += " If an epoch ends here, the epochs may have other lengths, as drop_last causes."
        finding.alternatives = ["data-order"]
    return finding


def _stages(pair: Pair) -> tuple[Record, Record]:
    return pair.a.update["gradients"], pair.b.update["gradients"]


def _differing(pair: Pair) -> list[Difference]:
    if all("skipped" in side.update for side in pair.sides):
        return []  # Both overflowed, and neither used its gradients.
    return pair.differing(*_stages(pair), one_sided=True)


def zeroing(pair: Pair) -> Finding | None:
    kept = [[micro["kept"] for micro in side.update["micro"]] for side in pair.sides]
    index = next((index for index, flags in enumerate(zip(*kept, strict=False)) if flags[0] != flags[1]), None)
    if index is None:
        return None
    keeps, clears = pair.sides if kept[0][index] else pair.sides[::-1]
    if index:
        side, evidence = (
            clears,
            f"{clears.label} clears its gradients before micro-batch {index + 1}, and loses the earlier ones.",
        )
    else:
        side, evidence = keeps, f"{keeps.label} starts this update with gradients left over from before."
    rows = [[f"gradients before micro-batch {index + 1}", *("kept" if flags[index] else "cleared" for flags in kept)]]
    return Finding("accumulation", evidence, fix("zeroing", side.framework), values=rows)


def zeroing_that_matters(pair: Pair) -> Finding | None:
    finding = zeroing(pair)
    return finding if finding and _differing(pair) else None


def gradient_sync(pair: Pair) -> Finding | None:
    synced = [run.synced() for run in pair.shared.runs]
    if None in synced or synced[0] == synced[1]:
        return None
    side = pair.sides[not synced[1]]
    evidence = f"The ranks of {side.label} step on different gradients: they are not averaged."
    rows = [["ranks agree", *("yes" if flag else "no" for flag in synced)]]
    rows.append(["gradient norm", *(stage["sketch"][0] for stage in _stages(pair))])
    return Finding("gradient-sync", evidence, fix("gradient-sync", side.framework), values=rows)


def _treatment(stage: Record) -> str:
    if "clip" in stage:
        return f"to {stage['clip']['kind']} {stage['clip']['limit']!r}"
    return "changed by hand" if stage["changed"] else "none"


def _before_clipping(stage: Record) -> str | None:
    """The digest of the gradients as backward left them, where it is known."""
    return stage["clip"]["before"] if "clip" in stage else None if stage["changed"] else stage["digest"]


def clipping_finding(pair: Pair) -> Finding:
    stages = _stages(pair)
    rows: list[list[Any]] = [["clipping", *map(_treatment, stages)]]
    if any(norms := [stage.get("clip", {}).get("norm") for stage in stages]):
        rows.append(["norm before", *(norm or stage["sketch"][0] for norm, stage in zip(norms, stages, strict=True))])
    rows.append(["norm at the step", *(stage["sketch"][0] for stage in stages)])
    evidence = (
        "The backward passes give the same gradients, but they are clipped or scaled differently before the step."
    )
    clips = [
        side.at("clips", stage.get("clip", {}).get("where")) for side, stage in zip(pair.sides, stages, strict=True)
    ]
    side = pair.sides["clip" in stages[0] or "clip" not in stages[1]]
    return Finding("clipping", evidence, fix("clipping", side.framework), values=rows, where=clips[0] + clips[1])


def gradient_finding(found: list[Difference], pair: Pair) -> Finding:
    worst = found[0]
    if None in worst.norms:
        evidence = f"{worst.name} gets no gradient in {pair.sides[worst.norms[1] is None].label}."
    else:
        which = f"those of {plural(len(found), 'tensor')}, most of all {worst.name}," if worst.name else "they"
        evidence = f"The losses agree, but the gradients do not: {which} differ {apart(worst.distance)}."
    rows = tensor_rows(found, "gradient norm")
    return Finding(
        "gradient", evidence, fix("gradient"), subject=worst.name or None, values=rows, distance=worst.distance
    )


def gradients(pair: Pair) -> Finding | None:
    mine, theirs = stages = _stages(pair)
    if not (found := _differing(pair)):
        if _treatment(mine) != _treatment(theirs) and ("clip" in mine or "clip" in theirs):
            how = f"{_treatment(mine)} against {_treatment(theirs)}"
            pair.shared.note("clipping", f"Clipping differs ({how}), which changed no gradient.")
        return None
    before = [_before_clipping(stage) for stage in stages]
    treated_otherwise = _treatment(mine) != _treatment(theirs)
    if before[0] and before[0] == before[1]:
        return clipping_finding(pair)
    # The probe only samples each tensor, so this is likely rather than sure.
    same_at_first = mine["probe"] == theirs["probe"] and any(stage["changed"] for stage in stages)
    norms = [stage.get("clip", {}).get("norm") for stage in stages]
    if same_at_first and (treated_otherwise or None in before or norms[0] != norms[1]):
        finding = clipping_finding(pair)
        finding.alternatives = ["gradient"] * all(stage["changed"] for stage in stages)
        return finding
    if pair.shared.inexact and treated_otherwise:
        return clipping_finding(pair)
    return gradient_finding(found, pair)
