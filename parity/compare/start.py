"""Checks of where the runs start: ranks, weights, and which weights are trained."""

from parity.compare.fixes import fix
from parity.compare.micro import batch_fields, input_fields
from parity.compare.numbers import apart, elements, relative
from parity.compare.pair import Pair
from parity.compare.result import Finding
from parity.compare.runs import Rank, Run
from parity.console import plural
from parity.trace.format import unspan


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


def _acts_alone(run: Run) -> bool:
    """A group with no DDP in it, whose ranks start on the same batch: each process takes itself for the only one."""
    openers = [micro for rank in run.ranks.values() for micro in rank.update.get("micro", [])[:1]]
    batches = {str(batch_fields(micro) or input_fields(micro)) for micro in openers}
    return len(openers) > 1 and len(batches) == 1 and not any("DDP" in r.start["setup"] for r in run.ranks.values())


def independent_processes(pair: Pair) -> Finding | None:
    if pair.a.updates > 1 or (alone := [_acts_alone(run) for run in pair.shared.runs])[0] == alone[1]:
        return None
    if pair.a.update["gradients"]["digest"] == pair.b.update["gradients"]["digest"]:
        return None
    side = pair.sides[alone[1]]
    evidence = f"The processes of {side.label} do not train together: there is no DDP, and each takes all the data."
    rows = [["ranks that train together", *(1 if flag else pair.shared.runs[0].world for flag in alone)]]
    return Finding("topology", evidence, fix("world", side.framework), values=rows)


def unpaired(pair: Pair) -> list[tuple[Rank, Rank, int]]:
    """The tensors that have no counterpart and got a gradient, each with its own side and the other."""
    found = []
    for side, other, paired in zip(
        pair.sides, pair.sides[::-1], (pair.tensors, set(pair.tensors.values())), strict=True
    ):
        stage = side.update["gradients"]
        used = unspan(stage["detail"]["tensors"]) if "detail" in stage else side.optimizer["group_of"]
        found += [(side, other, number) for number in used if number not in paired]
    return found


def _untied(pair: Pair) -> str | None:
    for number, other in pair.tensors.items():
        tensors = pair.a.tensors[number], pair.b.tensors[other]
        if ("ties" in tensors[0]) != ("ties" in tensors[1]):
            index = "ties" in tensors[1]
            counts = [sum(t["layout"] == tensors[0]["layout"] for t in side.tensors) for side in pair.sides]
            if counts[index] < counts[not index]:  # Or the second name is only an alias of the module.
                names = " and ".join([tensors[index]["name"], *tensors[index]["ties"]])
                return f"{pair.sides[index].label} ties {names}, and {pair.sides[not index].label} keeps them apart."
    return None


def architecture(pair: Pair) -> Finding | None:
    """A parameter that only one side has. One that gets no gradient and changes nothing is no fault."""
    if pair.a.update["gradients"]["digest"] == pair.b.update["gradients"]["digest"]:
        return None
    evidence, name = _untied(pair), None
    for side, other, number in [] if evidence else unpaired(pair)[:1]:
        name = side.name(number)
        evidence = f"{side.label} trains {name} ({side.tensors[number]['layout']}), which {other.label} does not have."
    rows = [["parameters", *(sum(t["kind"] == "parameter" for t in rank.tensors) for rank in pair.sides)]]
    return Finding("initial-weights", evidence, fix("architecture"), subject=name, values=rows) if evidence else None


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
    if (counts := [side.optimizer.get("of", 1) for side in pair.sides])[frozen is b] > counts[frozen is a]:
        evidence = (
            f"{frozen.label} has more optimizers, and the one that steps here does not train {a.name(odd[0])}. "
            "Each step counts as an update, so the runs cannot be lined up."
        )
        advice = "share the parameters among the same optimizers, and step them in the same order."
        return Finding("optimizer", evidence, advice, values=[["optimizers", *counts]], alternatives=["trainable"])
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
