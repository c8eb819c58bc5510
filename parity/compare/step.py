"""Checks of the optimizer's step: its rates, its settings and the weights that it leaves."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity.compare.fixes import fix
from parity.compare.numbers import apart, elements, relative
from parity.compare.pair import Difference, Pair, tensor_rows
from parity.compare.result import Finding
from parity.compare.runs import UNCHANGED, Rank
from parity.console import plural
from parity.trace.format import Record

# These choose a kernel, not an algorithm. They are a cause only if the weights then differ.
_KERNELS = ("foreach", "fused", "capturable", "differentiable")
AT_EXIT = "Every update agrees."
_NO_TENSORS = {"digest": UNCHANGED, "sketch": [0, 0, 0, 0], "detail": {"tensors": [], "packed": ""}}


def _groups(pair: Pair) -> dict[tuple[int, int], int]:
    """Each pair of parameter groups that have a tensor in common, with one such tensor."""
    mine, theirs = pair.a.optimizer["group_of"], pair.b.optimizer["group_of"]
    key = (pair.a.optimizer["number"], pair.b.optimizer["number"])
    known = pair.groups.get(key)
    if known is None or known[0] is not mine or known[1] is not theirs:
        common = [(n, other) for n, other in pair.tensors.items() if n in mine and other in theirs]
        known = pair.groups[key] = mine, theirs, {(mine[n], theirs[other]): n for n, other in reversed(common)}
    return known[2]


def _same(a: Any, b: Any) -> bool:
    """Two formulas for one schedule may differ in a double's last bit, which no float32 weight can feel."""
    return bool(a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-13)))


def _cadence(side: Rank, ranks: int) -> str | None:
    """How a side's schedule has advanced, if not once for each update."""
    steps, done = side.optimizer.get("schedule_steps"), side.optimizer["steps"] - 1
    if not isinstance(steps, int) or steps == done:
        return None
    if steps < done:
        count = f"{plural(steps, 'time')} in {plural(done, 'update')}"
        return f"{side.label} has advanced its schedule {count}: perhaps once an epoch."
    per = [
        name for name, count in (("rank", ranks), ("micro-batch", len(side.update["micro"]))) if steps == done * count
    ]
    return f"{side.label} advances its schedule " + (
        f"once for each {' or '.join(per)}." if per else "ahead of its updates."
    )


def learning_rate(pair: Pair) -> Finding | None:
    a, b = pair.sides
    for (mine, theirs), number in _groups(pair).items():
        rates = a.optimizer["lr"][mine], b.optimizer["lr"][theirs]
        if _same(*rates):
            continue
        several = len(a.optimizer["lr"]) + len(b.optimizer["lr"]) > 2
        whose = f" of {a.name(number)}" if several else ""
        evidence = f"The learning rate{whose} is {rates[0]!r} in {a.label}, and {rates[1]!r} in {b.label}."
        rows: list[list[Any]] = [["learning rate", *rates]]
        advice = fix("learning-rate", b.framework)
        steps = [side.optimizer.get("schedule_steps", "no scheduler") for side in pair.sides]
        if steps[0] != steps[1]:
            rows.append(["scheduler steps", *steps])
            for side in () if "no scheduler" in steps else (b, a):
                if cadence := _cadence(side, pair.shared.runs[0].world):
                    evidence, advice = f"{evidence} {cadence}", fix("schedule-cadence", side.framework)
                    break
        where = [line for side in pair.sides for line in _built_at(side)]
        return Finding("learning-rate", evidence, advice, subject="lr", values=rows, where=where)
    return None


def _built_at(side: Rank) -> list[str]:
    if schedule := side.optimizer.get("schedule"):
        return side.at(f"builds its {schedule['class']}", schedule.get("where"))
    return side.at("builds its optimizer", side.optimizer.get("where"))


def _algorithm(kind: str, settings: Record) -> Record:
    """Settings, with Adam and AdamW told apart only where weight decay makes them differ."""
    settings = {name: value for name, value in settings.items() if name not in _KERNELS}
    decoupled = settings.pop("decoupled_weight_decay", False) or kind == "AdamW"
    return settings | ({"decoupled_weight_decay": decoupled} if settings.get("weight_decay") else {})


def _setting_rows(pair: Pair) -> Iterator[tuple[list[Any], int]]:
    kinds = [side.optimizer["class"] for side in pair.sides]
    for (group_a, group_b), number in _groups(pair).items():
        mine = _algorithm(kinds[0], pair.a.optimizer["settings"][group_a])
        theirs = _algorithm(kinds[1], pair.b.optimizer["settings"][group_b])
        numeric = [{n for n, v in side.items() if isinstance(v, float | list)} for side in (mine, theirs)]
        if kinds[0] != kinds[1] and not (numeric[0] <= theirs.keys() and numeric[1] <= mine.keys()):
            yield ["class", *kinds], number
            continue
        for name in mine:
            if name in theirs and not _same(mine[name], theirs[name]):
                yield [name, mine[name], theirs[name]], number


def _optimizer_finding(pair: Pair, evidence: str, rows: list[list[Any]], subject: str | None) -> Finding:
    where = [line for side in pair.sides for line in side.at("builds its optimizer", side.optimizer.get("where"))]
    return Finding("optimizer", evidence, fix("optimizer", pair.b.framework), subject=subject, values=rows, where=where)


def optimizer_settings(pair: Pair) -> Finding | None:
    news = [side.update["optimizer"] for side in pair.sides]
    if not any(key in record for record in news for key in ("class", "settings", "members")):
        return None
    if not (found := list(_setting_rows(pair))):
        return None
    (name, mine, theirs), number = found[0]
    which = f" for {pair.a.name(number)}" if len(_groups(pair)) > 1 else ""
    evidence = f"The optimizer's {name}{which} is {mine!r} in {pair.a.label}, and {theirs!r} in {pair.b.label}."
    return _optimizer_finding(pair, evidence, list({row[0]: row for row, _ in reversed(found)}.values())[::-1], name)


def weights(pair: Pair) -> Finding | None:
    a, b = pair.sides
    if ("skipped" in a.update) != ("skipped" in b.update):
        evidence = (
            f"Only {pair.sides['skipped' in b.update].label} skips this step, because its scaled gradients overflowed."
        )
        return Finding("precision", evidence, fix("precision", b.framework))
    if not (found := pair.differing(a.update["weights"], b.update["weights"])):
        return None
    rows: list[list[Any]] = [["class", a.optimizer["class"], b.optimizer["class"]]]
    rows += [[name, *(side.optimizer["settings"][0].get(name) for side in pair.sides)] for name in _KERNELS]
    rows = [row for row in rows if (row[1] or False) != (row[2] or False)]
    worst = found[0]
    evidence = (
        f"From the same gradients and rates, the step leaves values of {worst.name or 'the weights'} that differ "
        f"{apart(worst.distance)}."
    )
    finding = _optimizer_finding(pair, evidence, rows + tensor_rows(found, "norm"), worst.name or None)
    finding.distance = worst.distance
    if rows:
        finding.evidence += f" The optimizers differ in {rows[0][0]}."
    elif len(fresh := [side for side in pair.sides if side.optimizer["steps"] == 1]) == 1:
        finding.evidence += f" {fresh[0].label} has built a new optimizer, which starts with no state."
    else:
        finding.evidence += " The settings agree, so its state or code differs, or weights were changed outside it."
        finding.fix = fix("weights")
    return finding


def buffers(pair: Pair) -> Finding | None:
    if not (found := pair.differing(*(side.update.get("buffers", _NO_TENSORS) for side in pair.sides))):
        return None
    worst = found[0]
    evidence = (
        f"The outputs agree, but the values of {worst.name or 'the buffers'} now differ "
        f"{apart(worst.distance)}: another momentum, or an extra pass in train mode."
    )
    rows = tensor_rows(found, "norm")
    return Finding(
        "forward", evidence, fix("forward"), subject=worst.name or None, values=rows, distance=worst.distance
    )


def _seen_only_at_exit(pair: Pair) -> list[Difference]:
    """Tensors such as a saved running average. They have not changed since they were seen, so no digest has them."""
    found = []
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        late = mine["seen"] == theirs["seen"] == pair.a.updates and mine["kind"] != "cache"
        sketches = mine["sketch"], theirs["sketch"]
        if late and mine["digest"] != theirs["digest"] and not pair.shared.close(*sketches, elements(mine["layout"])):
            found.append(Difference(pair.a.name(number), relative(*sketches), [sketch[0] for sketch in sketches]))
    return found


def final_weights(pair: Pair) -> Finding | None:
    if not (found := pair.differing(pair.a.end["weights"], pair.b.end["weights"]) or _seen_only_at_exit(pair)):
        return None
    worst = found[0]
    evidence = (
        f"At exit the values of {worst.name or 'the weights'} differ {apart(worst.distance)}: "
        "they were changed outside the optimizer."
    )
    rows = tensor_rows(found, "norm")
    finding = Finding("optimizer", evidence, fix("weights"), subject=worst.name or None, values=rows)
    return replace(finding, distance=worst.distance, agreed=AT_EXIT)
