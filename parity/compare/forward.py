"""Checks of a forward pass and its loss."""

import math
from typing import Any

from parity.compare.fixes import fix
from parity.compare.micro import Micro, other_draws
from parity.compare.numbers import apart, elements, relative
from parity.compare.result import Finding
from parity.trace.format import Record


def edited_weights(micro: Micro) -> Finding | None:
    pair = micro.pair
    edits = [side.update.get("edited") for side in pair.sides]
    if not micro.forward_suspect or edits[0] == edits[1] or (all(edits) and pair.shared.inexact):
        return None
    evidence = "Both runs change their weights between updates, outside the optimizer, and not in the same way."
    if not all(edits):
        label = pair.sides[not edits[0]].label
        evidence = f"{label} changes its weights between updates, outside the optimizer, and the other does not."
    return Finding("optimizer", evidence, fix("weights"))


def _off(modes: Record) -> tuple[int, int, bool]:
    return modes.get("dropout off", 0), modes.get("norm off", 0), "eval" in modes


def train_mode(micro: Micro) -> Finding | None:
    modes = [record.get("modes", {}) for record in micro.records]
    if _off(modes[0]) == _off(modes[1]) or not all("calls" in record for record in micro.records):
        return None
    index = _off(modes[1]) > _off(modes[0])
    side = micro.pair.sides[index]
    if not micro.forward_suspect:
        micro.pair.shared.note("modes", f"{side.label} trains with modules in eval mode, which changed no number.")
        return None
    # Without dropout or norm layers the flag matters only to functional dropout, which would show as random draws.
    if _off(modes[0])[:2] == _off(modes[1])[:2] and bool(micro.a["rng"]) == bool(micro.b["rng"]):
        return None
    name = modes[index]["eval"] if isinstance(modes[index].get("eval"), str) else None
    evidence = (
        f"{side.label} trains with {f'{name} and perhaps others' if name else 'modules'} in eval mode{micro.which}."
    )
    rows: list[list[Any]] = [
        [f"{kind} layers in eval mode", *(entry.get(f"{kind} off", 0) for entry in modes)]
        for kind in ("dropout", "norm")
        if any(f"{kind} off" in entry for entry in modes)
    ]
    return Finding("train-mode", evidence, fix("train-mode", side.framework), subject=name, values=rows)


def precision(micro: Micro) -> Finding | None:
    if not micro.forward_suspect:
        return None
    pair = micro.pair
    rows = [["autocast", *(record["autocast"] or "off" for record in micro.records)]]
    if any(side.start["setup"]["gpu"] for side in pair.sides):
        rows.append(["matmul precision", *(side.start["setup"]["matmul precision"] for side in pair.sides)])
    if not (rows := [row for row in rows if row[1] != row[2]]):
        return None
    name, mine, theirs = rows[0]
    evidence = f"The forward pass runs with {name} {mine} in {pair.a.label}, and {theirs} in {pair.b.label}."
    return Finding("precision", evidence, fix("precision", pair.b.framework), subject=name, values=rows)


def rng(micro: Micro) -> Finding | None:
    if not micro.suspect or not all("calls" in record for record in micro.records):
        return None
    pair = micro.pair
    # Draws between the fetch and the forward pass count only if they can have reached the inputs.
    key = "drawn" if micro.inputs_differ_first and other_draws(micro, "drawn") else "rng"
    if not (streams := other_draws(micro, key)):
        return None
    mine, theirs = (record[key] for record in micro.records)
    evidence = f"Both runs draw random numbers{micro.which}, but {streams[0]}'s stream is in another state."
    reseeded = [side for side in pair.sides if "seeds" in side.update]
    seeds = [side.seeds[-1]["seed"] if side.seeds else "none" for side in pair.sides]
    rows = [[f"{streams[0]} random state", mine[streams[0]], theirs[streams[0]]]]
    if streams[0] in ("numpy", "python"):  # Only torch's seeding is watched.
        evidence += " It was seeded otherwise or not at all, or one side has drawn more from it."
        seeding = "numpy.random.seed" if streams[0] == "numpy" else "random.seed"
        return Finding("rng", evidence, f"call {seeding} alike in both scripts.", subject=streams[0], values=rows)
    if seeds[0] != seeds[1] or "none" in seeds:
        rows.append(["last seed", *seeds])
        evidence += " This rank was seeded otherwise, or not at all."
        advice = fix("seed", pair.b.framework)
    elif len(reseeded) == 1:
        evidence += f" Only {reseeded[0].label} has seeded again since the last update."
        advice = fix("seed", reseeded[0].framework)
    else:
        after = " An evaluation ran just before." if pair.a.evaluation or pair.b.evaluation else ""
        evidence += f" The seeds agree, so one side has drawn more from it since.{after}"
        advice = fix("extra-draw")
    where = [line for side in pair.sides for line in side.seeded_at()]
    return Finding("rng", evidence, advice, subject=streams[0], values=rows, where=where)


def forward(micro: Micro) -> Finding | None:
    a, b = micro.records
    if not micro.forward_suspect:
        return None
    shapes = [sorted(layout for _, layout, _ in record["outputs"] if not layout.endswith("[]")) for record in (a, b)]
    # With the last layers agreeing, the difference is the model's only if the loss is of the same kind on both sides.
    after_layers = micro.outputs == "unknown" and micro.same_calls
    if after_layers and a["loss"].get("function") != b["loss"].get("function"):
        return None
    if micro.outputs == "unknown" and not after_layers and (a["last"] or [0])[0] != (b["last"] or [1])[0]:
        return None  # The outputs cannot be compared: `loss` says what is known.
    alike = shapes[0] == shapes[1]
    if (not alike and micro.pair.shared.tolerance) or (
        alike and micro.pair.shared.close(a["sketch"], b["sketch"], sum(map(elements, shapes[0])))
    ):
        micro.pair.shared.inexact = True
        return None  # Outputs of other shapes cannot be measured against each other, so the loss is the judge.
    losses = [[record["loss"]["value"]] for record in (a, b)]
    distance = relative(a["sketch"], b["sketch"]) if alike else relative(*losses)
    what = "model's outputs" if alike else "model's outputs differ, and the losses"
    evidence = f"From the same weights and inputs, the {what} differ {apart(distance)}{micro.which}."
    rows = [["norm of the outputs", a["sketch"][0], b["sketch"][0]]] if alike else []
    if (rates := [record["modes"].get("rates", []) for record in (a, b)])[0] != rates[1]:
        rows.append(["dropout rates", *rates])
    rows.append(["loss", losses[0][0], losses[1][0]])
    evidence += " The last layer with weights still agrees." * after_layers
    return Finding(
        "forward", evidence, fix("forward"), values=rows, distance=distance, alternatives=["loss"] * after_layers
    )


def _whole_ratio(mine: float, theirs: float) -> int | None:
    small, large = sorted((abs(mine), abs(theirs)))
    ratio = large / small if small and math.isfinite(large) else 0
    return round(ratio) if 1.5 < ratio < 1e9 and math.isclose(ratio, round(ratio), rel_tol=1e-5) else None


def loss(micro: Micro) -> Finding | None:
    pair = micro.pair
    mine, theirs = (record["loss"] for record in micro.records)
    if not micro.loss_differs or pair.shared.close([mine["value"]], [theirs["value"]]):
        return None
    rows = [["loss given to backward", mine["value"], theirs["value"]]]
    if mine.get("function") != theirs.get("function"):
        rows.append(["loss function", mine.get("function"), theirs.get("function")])
    if ratio := _whole_ratio(mine["value"], theirs["value"]):
        smaller = pair.sides[abs(theirs["value"]) < abs(mine["value"])]
        evidence = f"The loss that {smaller.label} gives to backward is {ratio} times smaller{micro.which}."
        window = ratio == len(pair.a.update["micro"]) and len(rows) == 1
        evidence += " That is the number of micro-batches in an update." * window
        return Finding("loss", evidence, fix("loss-scale", smaller.framework) if window else fix("loss"), values=rows)
    if "target" in mine and "target" in theirs and mine["target"] != theirs["target"] and len(rows) == 1:
        evidence = f"The outputs agree, but the loss is taken against other targets{micro.which}."
        return Finding("data-content", evidence, fix("data-content"), values=rows, alternatives=["loss"])
    distance = relative([mine["value"]], [theirs["value"]])
    known = "The model's outputs agree, but the" if micro.outputs == "same" else "The"
    evidence = f"{known} losses differ {apart(distance)}{micro.which}."
    if micro.outputs != "same":
        evidence += " That arises after the last layer with weights, or in a forward pass that could not be compared."
    unsure = ["forward"] * (micro.outputs != "same")
    return Finding("loss", evidence, fix("loss"), values=rows, distance=distance, alternatives=unsure)
