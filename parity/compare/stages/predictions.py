"""An evaluation's outputs one by one: whether each belongs to the same example, and is the same or close."""

from collections.abc import Iterator

from parity.compare.closeness import apart, relative
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.totals import Tied, Totals
from parity.console import some


class Misplaced(Evidence):
    cause = "evaluation"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"The evaluation's {self.subject} holds the same values, but for other examples: "
            "one run reorders its rows, and does not put them back."
        )


class OtherOutput(Evidence):
    cause = "evaluation"
    same_batches: bool

    def sentence(self, a: Who, b: Who) -> str:
        how = "" if self.distance is None else f" {apart(self.distance)}"
        return f"On the same examples, the evaluation's {self.subject} differs{how}."


def _called(output: Tied) -> str:
    name = output.first.name
    return {"0": "output", "last": "last layer's output"}.get(name, f"output {name}")


def _misplaced(mine: Tied, theirs: Tied) -> bool:
    return any(joined.isdisjoint(theirs.ties.get(given, joined)) for given, joined in mine.ties.items())


def _distance(mine: Tied, theirs: Tied) -> float:
    return relative(mine.signed, theirs.signed) if mine.signed and theirs.signed else 0.0


def _returns_rows(side: Totals) -> bool:
    return any(not output.first.scalar and output.first.name != "last" for output in side.tied.values())


def _pairs(a: Totals, b: Totals, context: Context) -> Iterator[tuple[Tied, Tied]]:
    """By name where the models' outputs have the same names, and otherwise by value and then by size."""
    mine, theirs = dict(a.tied), dict(b.tied)
    if a.models == b.models and all(map(_returns_rows, (a, b))):
        # Inside a model, the rows may rightly be in another order.
        mine, theirs = ({key: x for key, x in side.items() if x.first.name != "last"} for side in (mine, theirs))
    for key in list(mine) if mine.keys() == theirs.keys() else ():
        if (mine[key].rows, mine[key].first.floating) == (theirs[key].rows, theirs[key].first.floating):
            yield mine.pop(key), theirs.pop(key)
    for key, x in list(mine.items()):
        equal = [other for other, y in theirs.items() if x.sum == y.sum]
        if equal:
            yield mine.pop(key), theirs.pop(min(equal, key=lambda other: _misplaced(x, theirs[other])))
    for key, x in list(mine.items()):
        alike = [
            other
            for other, y in theirs.items()
            if (x.first.python, x.first.scalar) == (y.first.python, y.first.scalar)
            and (x.elements == y.elements or other == key)
            and (a.models == b.models or (context.closeness and x.keyed and y.keyed))
        ]
        if alike:
            yield mine.pop(key), theirs.pop(min(alike, key=lambda other: _distance(x, theirs[other])))
    for side, alone in zip(context.sides, (mine, theirs), strict=True):
        if alone and a.models == b.models:
            context.leave(f"the evaluation's {some(list(map(_called, alone.values())))}, which only {side} has")


def _difference(mine: Tied, theirs: Tied, context: Context) -> Evidence | None:
    same_batches = mine.calls == theirs.calls
    if mine.sum == theirs.sum:
        return Misplaced(subject=_called(theirs)) if _misplaced(mine, theirs) else None
    if mine.first.scalar and not same_batches:
        context.leave("the evaluation's figures for whole batches, since the runs batch it differently")
        return None
    if not (mine.first.floating and theirs.first.floating):
        return OtherOutput(same_batches, subject=_called(theirs))
    x, y = (mine.keyed, theirs.keyed) if mine.keys == theirs.keys else (mine.signed, theirs.signed)
    if not (x and y):
        context.leave("the order of the evaluation's outputs, since it runs in train mode with gradients on")
        return None if context.closeness else OtherOutput(same_batches, subject=_called(theirs))
    if not context.close(x, y, mine.elements):
        return OtherOutput(same_batches, subject=_called(theirs), distance=relative(x, y))
    if mine.keys != theirs.keys:
        context.leave("the order of the evaluation's outputs, since the models' inputs are not the same bits")
    return None


def predictions(a: Totals, b: Totals, context: Context) -> tuple[Evidence | None, int]:
    """The surest difference, and how many outputs could be compared."""
    found = [_difference(mine, theirs, context) for mine, theirs in _pairs(a, b, context)]
    differences = [each for each in found if each]
    return max(differences, key=lambda e: float("inf") if e.distance is None else e.distance, default=None), len(found)
