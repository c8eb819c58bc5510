"""Checks of where the runs start: ranks, weights, and which weights are trained."""

from parity.compare.fixes import fix
from parity.compare.numbers import apart, elements, relative
from parity.compare.pair import Pair
from parity.compare.result import Finding
from parity.compare.runs import Rank, Run
from parity.console import plural


def topology(a: Run, b: Run) -> Finding | None:
    if not (a.first and b.first) or (a.world, a.ranks.keys()) == (b.world, b.ranks.keys()):
        return None
    rows = [["ranks in the group", a.world, b.world], ["processes that train", len(a.ranks), len(b.ranks)]]
    for run, rank in ((a, a.first), (b, b.first)):
        if len(run.ranks) > run.world:
            evidence = f"{run.label} starts {len(run.ranks)} processes that form no group, so each trains alone."
            return Finding("topology", evidence, fix("world", rank.framework), values=rows)
    evidence = f"{a.label} trains on {plural(a.world, 'rank')}, and {b.label} on {b.world}."
    return Finding(
        "topology", evidence, fix("world", (a.first if a.world < b.world else b.first).framework), values=rows
    )


def unpaired(pair: Pair) -> list[tuple[Rank, Rank, int]]:
    """The trained tensors that have no counterpart, each with its own side and the other."""
    paired = (pair.tensors.keys(), set(pair.tensors.values()))
    return [
        (side, other, number)
        for side, other, known in zip(pair.sides, pair.sides[::-1], paired, strict=True)
        for number in side.optimizer["group_of"]
        if number not in known
    ]


def architecture(pair: Pair) -> Finding | None:
    """A parameter that only one side has. One that gets no gradient and changes nothing is no fault."""
    if pair.a.update["gradients"]["digest"] == pair.b.update["gradients"]["digest"] or not (alone := unpaired(pair)):
        return None
    side, other, number = alone[0]
    tensor, name = side.tensors[number], side.name(number)
    tied = [t for t in other.tensors if "ties" in t and t["layout"] == tensor["layout"]]
    if tied:
        evidence = (
            f"{other.label} ties {' and '.join([tied[0]['name'], *tied[0]['ties']])}; {side.label} trains {name} apart."
        )
    else:
        evidence = f"{side.label} trains {name} ({tensor['layout']}), which {other.label} does not have."
    rows = [["parameters", *(sum(t["kind"] == "parameter" for t in rank.tensors) for rank in pair.sides)]]
    return Finding("initial-weights", evidence, fix("architecture"), subject=name, values=rows)


def initial_weights(pair: Pair) -> Finding | None:
    a, b = pair.sides
    if "tensors" not in a.update and "tensors" not in b.update:
        return None
    differing = []
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        # Only tensors that both sides first showed at this update: a later sight may be of a changed one.
        if mine["digest"] == theirs["digest"] or "cache" in (mine["kind"], theirs["kind"]):
            continue
        if mine["seen"] != theirs["seen"] or mine["seen"] != a.updates - 1:
            continue
        if mine["layout"] != theirs["layout"]:
            evidence = f"{a.name(number)} is {mine['layout']} in {a.label}, and {theirs['layout']} in {b.label}."
            rows = [["dtype and shape", mine["layout"], theirs["layout"]]]
            return Finding("initial-weights", evidence, fix("architecture"), subject=a.name(number), values=rows)
        if not pair.shared.close(mine["sketch"], theirs["sketch"], elements(mine["layout"])):
            differing.append((number, mine, theirs))
    if not differing:
        return None
    number, mine, theirs = differing[0]
    distance = relative(mine["sketch"], theirs["sketch"])
    evidence = (
        f"{len(differing)} of {len(pair.tensors)} tensors start from other values. "
        f"The first is {a.name(number)}, whose values differ {apart(distance)}."
    )
    for side, tensor, other_tensor in ((a, mine, theirs), (b, theirs, mine)):
        if "loaded" in other_tensor and "loaded" not in tensor:
            evidence += f" {side.label} does not load it from a state dict, as the other does."
        elif not side.seeds and "loaded" not in tensor:
            evidence += f" {side.label} never seeds torch."
    rows = [[f"norm of {a.name(n)}", x["sketch"][0], y["sketch"][0]] for n, x, y in differing[:3]]
    where = [line for side in pair.sides for line in side.seeded_at()]
    return Finding(
        "initial-weights",
        evidence,
        fix("initial-weights", b.framework),
        subject=a.name(number),
        values=rows,
        where=where,
    )


def trainable(pair: Pair) -> Finding | None:
    a, b = pair.sides
    if a.update["gradients"]["digest"] == b.update["gradients"]["digest"]:
        return None
    mine, theirs = a.optimizer["group_of"], b.optimizer["group_of"]
    odd = [number for number, other in pair.tensors.items() if (number in mine) != (other in theirs)]
    if not odd:
        return None
    trains, frozen = (a, b) if odd[0] in mine else (b, a)
    more = f", and {len(odd) - 1} more tensors differ likewise" if len(odd) > 1 else ""
    evidence = (
        f"{trains.label} trains {a.name(odd[0])}; {frozen.label} freezes it or leaves it out of the optimizer{more}."
    )
    return Finding(
        "trainable",
        evidence,
        fix("trainable", frozen.framework),
        subject=a.name(odd[0]),
        values=[["tensors trained", len(mine), len(theirs)]],
        where=frozen.at("builds its optimizer", frozen.optimizer.get("where")),
    )
