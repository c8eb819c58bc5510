"""Whatever last wrote a weight or a gradient, outside backward and the optimizer."""

from parity.compare.evidence import Evidence, Focus, Found
from parity.compare.operations import patterns
from parity.compare.operations.graphs import first_draw
from parity.compare.operations.patterns import lines, other_arguments
from parity.compare.pairing.pair import Pair
from parity.trace.operations import Noted


def _suspects(found: Found, pair: Pair) -> list[int]:
    subject, a = found.evidence.subject, pair.a
    numbers = [n for n in pair.tensors if not (found.cause == "weight-average" and n in a.trained)]
    return [n for n in numbers if subject in (a.name(n), a.tensors[n].name)] or numbers


def last_writer(found: Found, pair: Pair, mine: Noted, theirs: Noted) -> Evidence | None:
    sides, gradients = found.sides, found.evidence.focus is Focus.GRADIENTS
    a, b = (each.gradients if gradients else each.weights for each in (mine.writers(), theirs.writers()))
    alike = None
    for number in _suspects(found, pair):
        x, y, name = a.get(number), b.get(pair.tensors[number]), pair.a.name(number)
        name, shown = f"the gradient of {name}" if gradients else name, lines((x, sides[0]), (y, sides[1]))
        if x and y:
            rows = other_arguments(x, y) if x.name == y.name else []
            if rows or x.name != y.name:
                return patterns.OtherWriters((x, y), subject=name, rows=rows, lines=shown)
            alike = alike or patterns.Writers((x, y), subject=name, lines=shown)
        elif (only := x or y) and found.cause != "initial-weights":
            return patterns.WritesAlone(only, sides[not y], side=sides[not x], subject=name, lines=shown)
    if alike is None or found.cause != "initial-weights" or alike.operations[0].name == "copy_":
        return alike
    seeds = [each.seed for each in alike.operations]
    if seeds[0] != seeds[1] or None in seeds:
        row = ["seed when it was written", *seeds]
        return patterns.OtherSeeds(alike.operations, subject=alike.subject, rows=[row], lines=alike.lines)
    graphs = zip(mine.backward()[:1], theirs.backward()[:1], strict=False)
    return next(filter(None, (first_draw(*both, sides) for both in graphs)), alike)
