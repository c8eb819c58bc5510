"""Two runs' precision, where their numbers cannot show it: rounding has taken those apart, or they were widened."""

from parity.compare.evidence import Evidence, found
from parity.compare.pairs import MicroPair, Pair
from parity.compare.stages.weights import other_layout
from parity.trace.schema import Micro


def _floats(record: Micro) -> str:
    layouts = [field.layout for field in (*record.input_fields(), *record.outputs)] + list(record.last or ())[:1]
    return " and ".join(sorted({layout.partition("[")[0] for layout in layouts if "float" in layout}))


def of_tensors(pair: Pair) -> Evidence | None:
    news = any(side.update.tensors if side.current else side.end for side in pair.sides)
    for number, other in pair.tensors.items() if news else ():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        if mine.layout != theirs.layout and "cache" not in (mine.kind, theirs.kind):
            return other_layout(pair.a.name(number), mine.layout, theirs.layout)
    return None


def of_a_pass(micro: MicroPair) -> Evidence | None:
    mine, theirs = map(_floats, micro.records)
    if not (mine and theirs) or mine == theirs:
        return None
    return found(
        "precision",
        "setting",
        what="What the model takes and gives",
        side=micro.pair.b.who,
        subject="dtype",
        rows=[["dtype", mine, theirs]],
    )


def asked_for(pair: Pair) -> Evidence | None:
    records = (side.update if side.current else side.end for side in pair.sides)
    mine, theirs = (" and ".join(record.halves) if record else "" for record in records)
    if mine == theirs:
        return None
    row = ["new dtype", mine or "none", theirs or "none"]
    return found("precision", "cast", side=pair.sides[bool(theirs)].who, subject=theirs or mine, rows=[row])


def of_an_evaluation(pair: Pair) -> Evidence | None:
    mine, theirs = pair.a.evaluation, pair.b.evaluation
    if not (mine and theirs) or mine.autocast == theirs.autocast:
        return None
    row = ["autocast", mine.autocast or "off", theirs.autocast or "off"]
    return found("evaluation", "setting", what="In evaluation, autocast", subject="autocast", rows=[row])


def of_saved_files(pair: Pair) -> Evidence | None:
    known = {(saved.file, tensor.name): tensor.layout for saved in pair.a.saves for tensor in saved.tensors}
    for saved in pair.b.saves:
        layouts = {each.name: (known.get((saved.file, each.name), each.layout), each.layout) for each in saved.tensors}
        if odd := [name for name, (x, y) in layouts.items() if x.partition("[")[0] != y.partition("[")[0]]:
            seen = found("saved-weights", "values", files=(saved.file,) * 2, updates=(saved.update,) * 2)
            seen = seen.but(tensor=odd[0], count=len(odd), of=len(layouts), layouts=layouts[odd[0]])
            return seen.but(subject=f"{saved.file}: {odd[0]}")
    return None
