"""Checks of the batch: other examples, or the same ones prepared differently."""

from typing import Any

from parity.compare.fixes import fix
from parity.compare.micro import Fields, Micro, agree, batch_fields, contents, input_fields, other_draws
from parity.compare.result import Finding
from parity.compare.runs import Rank, Run, examples_of
from parity.trace.format import Record


def _differs(micro: Micro) -> bool:
    a, b = micro.records
    targets = [record["loss"].get("target") for record in (a, b)]
    other_targets = all(targets) and targets[0] != targets[1]
    if not (a["batches"] and b["batches"]):
        return bool(other_targets or (micro.inputs_differ_first and (micro.same_calls or micro.outputs != "same")))
    # A field is accounted for if the other side has it, from its loader or after preparing it in the step.
    loose = [contents(batch_fields(x)) - contents(batch_fields(y) + input_fields(y)) for x, y in ((a, b), (b, a))]
    if not all(loose):
        return False
    return micro.inputs_differ_first or (micro.outputs == "same" and (other_targets or not all(targets)))


def _fields(record: Record) -> Fields:
    target = [["the loss's target", "target[]", record["loss"]["target"]]] if "target" in record["loss"] else []
    return batch_fields(record) or input_fields(record) + target


def _indices(record: Record) -> Any:
    """The sampler's indices, or their digest where only the summary is kept."""
    return [batch.get("indices") for batch in record["batches"]]


def _shown(record: Record) -> str:
    indices = [index for batch in record["batches"] for index in batch.get("detail", {}).get("indices") or ()]
    return ", ".join(map(str, indices[:8])) + ", ..." * (len(indices) > 8) if indices else str(_indices(record)[0])


def _seen_earlier(run: Run, rank: Rank, record: Record) -> bool:
    """Whether this batch opened an earlier pass over the data too."""
    first = next((r for r in run.trace.ranks[rank.number] if r["kind"] == "update"), {}).get("micro") or [{}]
    return rank.updates > 1 and bool(first[0].get("batches")) and _indices(first[0]) == _indices(record)


def _other_order(micro: Micro, evidence: str, rows: list[list[Any]]) -> Finding:
    pair = micro.pair
    stale = [_seen_earlier(*side) for side in zip(pair.shared.runs, pair.sides, micro.records, strict=True)]
    if stale[0] != stale[1]:
        side = pair.sides[stale[1]]
        evidence += f" {side.label} starts this epoch with the batch that started its first: it does not reshuffle."
        return Finding("data-order", evidence, fix("same-order", side.framework), values=rows)
    return Finding("data-order", evidence, fix("data-order", pair.b.framework), values=rows)


def _found_elsewhere(micro: Micro) -> bool | None:
    """Whether the examples that only the first run has here come up at another place in the second."""
    mine, theirs = map(examples_of, micro.records)
    if not mine or not theirs:
        return None
    moved = {digest for place, digest in enumerate(mine) if theirs[place : place + 1] != [digest]}
    found = moved.intersection(micro.pair.shared.runs[1].examples())
    return bool(found) and len(found) >= len(moved) / 4


def _field_rows(mine: Fields, theirs: Fields) -> list[list[Any]]:
    odd = [[field for field in x if not contents([field]) <= contents(y)] for x, y in ((mine, theirs), (theirs, mine))]
    return [
        [f"field {x[0]}", *((x[1], y[1]) if x[1] != y[1] else (f"{x[1]} {x[2]}", f"{y[1]} {y[2]}"))]
        for x, y in zip(*odd, strict=False)
    ][:4]


def data(micro: Micro) -> Finding | None:
    a, b = micro.records
    if "calls" not in a or "calls" not in b:
        return None
    if not micro.suspect or not _differs(micro):
        if not micro.suspect and not agree(batch_fields(a), batch_fields(b)):
            micro.pair.shared.note("batches", "The loaders' batches differ in fields that changed no number.")
        return None
    framework, both_load = micro.pair.b.framework, bool(a["batches"] and b["batches"])
    sizes = [sum(batch["examples"] for batch in r["batches"]) or r.get("detail", {}).get("rows") for r in (a, b)]
    if all(sizes) and sizes[0] != sizes[1]:
        evidence = f"The batches{micro.which} have other sizes."
        rows = [["examples in the batch", *sizes]]
        return Finding("data-order", evidence, fix("batch-size", framework), subject="batch size", values=rows)
    indexed = both_load and all(_indices(a) + _indices(b))
    mine, theirs = (
        (_fields(a), _fields(b)) if both_load or not (a["batches"] or b["batches"]) else map(input_fields, (a, b))
    )
    rows, examples = _field_rows(mine, theirs), [examples_of(a), examples_of(b)]
    if indexed and _indices(a) != _indices(b) and not (examples[0] and examples[0] == examples[1]):
        rows = [["example indices", _shown(a), _shown(b)]]
        if (lengths := [r["batches"][0]["of"] for r in (a, b)])[0] != lengths[1]:
            rows.append(["examples in the data set", *lengths])
        return _other_order(micro, f"The samplers choose other examples for this rank{micro.which}.", rows)
    if _found_elsewhere(micro):
        return _other_order(micro, f"Both runs have these examples, but not at the same place{micro.which}.", rows)
    subject = rows[0][0].removeprefix("field ") if rows else None
    partly_same = bool(contents(mine) & contents(theirs))
    drawn = [] if both_load or not other_draws(micro, "drawn") else ["rng"]
    if indexed or (partly_same and not drawn):
        how = "have the same indices" if indexed else "agree in some fields"
        evidence = f"The examples{micro.which} {how}, but {f'field {subject}' if subject else 'their content'} differs."
        evidence += " No field agrees, so the data sets may also hold other examples." * (not partly_same)
        unsure = ["data-order"] * (not partly_same)
        return Finding("data-content", evidence, fix("data-content"), subject=subject, values=rows, alternatives=unsure)
    evidence = (
        f"The inputs differ{micro.which}, and there are no sampler indices to say why: "
        "they are other examples, or the same ones prepared differently."
    )
    evidence += " Both runs draw random numbers just before, from other states." * bool(drawn)
    unsure = ["data-content", *drawn]
    return Finding("data-order", evidence, fix("data-order", framework), values=rows, alternatives=unsure)


def prepared_in_the_step(micro: Micro) -> Finding | None:
    """The loaders agree, and the model or the loss is still given something else."""
    a, b = micro.records
    if not micro.suspect or "calls" not in a or "calls" not in b:
        return None
    mine, theirs = input_fields(a), input_fields(b)
    rows = _field_rows(mine, theirs)
    if micro.same_calls and rows and micro.inputs_differ_first:
        evidence = (
            f"The loaders agree, but the model's input {rows[0][0][6:]} differs{micro.which}: the step changes it."
        )
        return Finding("data-content", evidence, fix("data-content"), subject=rows[0][0][6:], values=rows)
    if micro.same_calls and micro.outputs == "differ" and len(mine) != len(theirs) and "lasts" not in a:
        names = [", ".join(name for name, _, _ in fields) for fields in (mine, theirs)]
        evidence = f"One side gives the model an input that the other does not, and the outputs differ{micro.which}."
        return Finding(
            "data-content", evidence, fix("data-content"), values=[["inputs", *names]], alternatives=["forward"]
        )
    return None
