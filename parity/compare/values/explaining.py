"""What differs where two implementations part: the lines, the arguments and the weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from parity.compare.evidence import Evidence, Row, Sides, SourceLine, Who, found
from parity.compare.values.following import Parting, ordered_gap
from parity.compare.values.operands import is_uniform, operands
from parity.compare.values.weights import Weights, is_part_of, naming_line
from parity.trace.values import Line, Operator, Value

_MOST_LINES = 4
_SINGLE = 2.0**-23
_NUMBERS = ("other", "exponent", "argument 1", "argument 2", "self", "alpha", "min", "max")
"""Arguments that are numbers of the arithmetic even when they are whole, and no size or axis."""


def place(operator: Operator) -> str:
    module = getattr(operator, "module", None)
    parts = [operator.line[0]] if operator.line else []
    parts += [f"from {operator.via[0]}"] if operator.via and operator.in_library else []
    parts += [f"in {module}"] if module else []
    return f"`{operator.name}` ({', '.join(parts)})" if parts else f"`{operator.name}`"


def source_lines(who: Who, operators: Iterable[Operator | None]) -> list[SourceLine]:
    """The first operator's line and its caller's, and then the others'."""
    shown = [each for each in operators if each and each.line]
    own = list(dict.fromkeys(each.line for each in shown))[:_MOST_LINES]
    lines = dict.fromkeys([*own[:1], *(each.via for each in shown[:1]), *own[1:]])
    return [SourceLine(who.label, *line) for line in lines if line]


def two_sided(pattern: str, shown: list[list[Any]], sides: Sides, **facts: Any) -> Evidence:
    """`shown` has each side's operators, with the one to name first."""
    lines = [line for who, operators in zip(sides, shown, strict=True) for line in source_lines(who, operators)]
    return found("operation", pattern, at_x=place(shown[0][0]), at_y=place(shown[1][0]), lines=lines, **facts)


def _same(x: Any, y: Any, tolerance: float = 1e-12) -> bool:
    numbers = all(isinstance(each, int | float) for each in (x, y))
    return math.isclose(x, y, rel_tol=tolerance) if numbers else x == y


def _numbers(values: list[Value]) -> Iterator[tuple[float, str, Value]]:
    """The constants in their arithmetic, less those that any formula has."""
    for value in values:
        for name, number in value.settings.items() if value.floating and not value.moves else ():
            counts = type(number) is float or (type(number) is int and name in _NUMBERS)
            if counts and abs(number) not in (0, 0.5, 1, 2) and abs(number) < 1e8:
                yield number, name, value


def _is_among(number: float, others: Iterable[float], tolerance: float) -> bool:
    """One side may divide where the other multiplies."""
    return any(_same(abs(number), form, tolerance) for other in others for form in (abs(other), 1 / abs(other)))


def _other_arguments(mine: list[Value], theirs: list[Value], *, kind: Any) -> tuple[list[Row], Value, Value] | None:
    for x in mine:
        if y := next((each for each in theirs if each.name == x.name), None):
            theirs = theirs[theirs.index(y) + 1 :]
            shared = (name for name in x.settings if name in y.settings and name not in _NUMBERS)
            names = [
                n for n in shared if isinstance(x.settings[n], kind) and not _same(x.settings[n], y.settings[n], 1e-6)
            ]
            if names:
                return [[f"{x.name}: {name}", x.settings[name], y.settings[name]] for name in names], x, y
    return None


@dataclass
class Explanation:
    parting: Parting
    sides: Sides

    def __post_init__(self) -> None:
        self.paths = self.parting.paths
        self.spans = [self.parting.span(side) for side in (0, 1)]
        self.weights = [Weights(path.values) for path in self.paths]
        self.operands = operands(self.paths, self.spans)

    def _values(self, side: int, numbers: Iterable[int]) -> list[Value]:
        return [self.paths[side].values[number] for number in sorted(numbers)]

    def _steps(self, side: int) -> list[Value]:
        """The span's arithmetic."""
        values = self._values(side, self.spans[side])
        return [each for each in values if not each.moves and each.floating] or values

    def _constants(self, side: int) -> list[Value]:
        """What goes into the span besides the input, and is not known to be right."""
        path = self.paths[side]
        return self._values(side, path.constants(self.spans[side]) - path.sound)

    # Arguments

    @cached_property
    def _arguments(self) -> tuple[list[Row], Value, Value] | None:
        """Of the first operator that both sides call with other arguments."""
        # Two ways to make one table may well differ in their sizes and axes.
        constants = ([each for each in self._constants(side) if each.floating and not each.moves] for side in (0, 1))
        own = _other_arguments(self._steps(0), self._steps(1), kind=object)
        return own or _other_arguments(*constants, kind=str | bool)

    def _own_numbers(self, tolerance: float) -> list[list[tuple[float, str, Value]]]:
        """The constants that only one side has there."""
        both = [list(_numbers([*self._steps(side), *_as_written(self._constants(side))])) for side in (0, 1)]
        return [
            list(
                {
                    each[0]: each for each in mine if not _is_among(each[0], (n for n, _, _ in theirs), tolerance)
                }.values()
            )
            for mine, theirs in (both, both[::-1])
        ]

    def _number_rows(self) -> list[Row]:
        own = self._own_numbers(1e-6)
        if not all(own):  # The other side may have applied it a step earlier.
            before = (
                path.values[max(0, span[0] - 8) : span[0]] for path, span in zip(self.paths, self.spans, strict=True)
            )
            earlier = [number for values in before for number, _, _ in _numbers(values)]
            own = [[e for e in numbers if e[1] in _NUMBERS and not _is_among(e[0], earlier, 1e-6)] for numbers in own]
        if not any(own) or max(map(len, own)) > 2:
            return []
        names = [name for numbers in own for _, name, _ in numbers if name not in _NUMBERS]
        cells = ([number for number, _, _ in numbers] for numbers in own)
        shown = [each[0] if len(each) == 1 else ", ".join(map(repr, each)) or None for each in cells]
        return [[names[0] if len(set(names)) == 1 else "constants", *shown]]

    # Weights

    def _used(self, side: int) -> list[Value]:
        return self.paths[side].weights_of(self.spans[side])

    def _is_lacking(self, side: int, weight: Value) -> bool:
        """Whether the other side has its values nowhere."""
        elsewhere = self.weights[1 - side].related(weight) or self.paths[side].graph.same_as(weight)
        return weight.floating and not elsewhere

    @cached_property
    def _lacking(self) -> list[list[Value]]:
        """Of each side's weights and buffers in the span."""
        stored = (self._values(side, path.constants(self.spans[side])) for side, path in enumerate(self.paths))
        return [[e for e in values if e.axes and self._is_lacking(side, e)] for side, values in enumerate(stored)]

    def _feeding(self, side: int) -> list[Value]:
        """The operators that moved the first step's inputs, back to the arithmetic that made them."""
        path, found = self.paths[side], []
        for number in (n for n in self._steps(side)[0].parents if path.values[n].varies):
            found.append(path.values[number])
            while found[-1].moves and found[-1].parents:
                found.append(path.values[found[-1].parents[0]])
        return found

    def _inputs_agree(self) -> bool:
        mine, theirs = (
            [path.sums(n) for n in self._steps(side)[0].parents if path.values[n].varies]
            for side, path in enumerate(self.paths)
        )
        return bool(mine and theirs) and all(ordered_gap(x, y) < 1e-6 for x in mine for y in theirs)

    def _wrong_weight(self) -> Evidence | None:
        if self._arguments or all(self._own_numbers(1e-6)) or not all(path.lost for path in self.paths):
            return None
        seen, used = found("initial-weights", "implementations", side=self.sides[1]), list(map(self._used, (0, 1)))
        lacking = [[each for each in weights if each.kind == "weight"] for weights in self._lacking]
        for side, path in enumerate(self.paths):
            if lacking[1 - side] and not lacking[side]:  # A gain of ones leaves a value that the other side has too.
                before = path.weights_of(map(path.values.index, self._feeding(side)))
                lacking[side] = [each for each in before if _is_constant(each) and self._is_lacking(side, each)]
        unmet = [[x for x in used[n] if not any(_related(x, y) for y in used[1 - n])] for n in (0, 1)]
        mine, theirs = (lacking[n] or unmet[n] for n in (0, 1))
        x, y = self._whole_weights(0)
        whole = all(self._whole_weights(-1)) or (x and y and math.prod(x.shape) == math.prod(y.shape))
        if mine and theirs and (whole or all(lacking)):
            return self._other_values(seen, mine[0], theirs[0])
        if any(lacking):
            side = int(not lacking[0])
            # A gain that the other side has folded into its next matrix is lacking too, and is no fault.
            folds = any(self._is_lacking(side, each) for each in self._sound_weights(side))
            return None if folds else seen.but(how="unused", subject=lacking[side][0].name, has=self.sides[side])
        if x and y and not any(unmet) and self._inputs_agree() and self._may_be_arranged(x, y):
            return seen.but(how="arranged", subject=y.name, other=x.name, pair=(x, y))
        return None

    def _whole_weights(self, step: int) -> list[Value | None]:
        return [path.uses_a_whole_weight(self._steps(side)[step]) for side, path in enumerate(self.paths)]

    def _may_be_arranged(self, x: Value, y: Value) -> bool:
        """Whether their order can be all that differs: each goes into one product, and they may be read otherwise."""
        steps = [self._steps(side)[0] for side in (0, 1)]
        given = (path.weights_of([path.values.index(step)]) for path, step in zip(self.paths, steps, strict=True))
        one_product = all(sum(len(each.axes) > 1 for each in weights) <= 1 for weights in given)
        read_alike = len(x.axes) == 1 or steps[0].name == steps[1].name
        return one_product and not (read_alike and _in_order(x, y))

    def _other_values(self, seen: Evidence, x: Value, y: Value) -> Evidence:
        seen, instead = seen.but(subject=y.name, other=x.name, pair=(x, y)), self.weights[0].holding(y)
        # A fix needs more than that two weights meet here: one must be able to stand for the other.
        fits = math.prod(y.shape) % math.prod(x.shape) == 0 and not _is_constant(x)
        if _is_constant(y) or not instead:
            return seen.but(how="constant" if fits and _is_constant(y) else "values")
        tied = math.prod(x.shape) == math.prod(y.shape) and y in self._sound_weights(1) and self._is_lacking(0, x)
        return seen.but(how="tied" if tied else "misplaced", instead=instead[0].name)

    def _sound_weights(self, side: int) -> list[Value]:
        return [each for each in self._values(side, self.paths[side].sound) if each.kind == "weight"]

    # Rounding that widening cannot take away

    def rounded(self) -> tuple[str, float] | None:
        """What was rounded before torch saw it, and to which epsilon, if that can be all that differs here."""
        lacking = [[each for each in own if not _is_constant(each)] for own in self._lacking]
        # A weight that the other side has nothing like is no rounding. It may compute a table as it goes, though.
        suspects = [
            (f"{each.name or 'a tensor'} in {who}", each.stored_epsilon)
            for who, own in zip(self.sides, lacking, strict=True)
            for each in own
            if all(lacking) or each.kind == "stored"
        ]
        for side, who in enumerate(self.sides):
            opaque = (each for each in self._steps(side) if each.kind == "opaque")
            suspects += [(f"{place(each)} in {who}", each.epsilon or _SINGLE) for each in opaque]
            written = (number for number, _, _ in self._own_numbers(1e-12)[side] if len(f"{abs(number):.12g}") > 7)
            suspects += [(f"the constant {number!r} in {who}", _SINGLE) for number in written]
        if self._arguments or all(self._own_numbers(1e-6)):
            return None
        # An angle's rounding grows with the position.
        enough = (each for each in suspects if self.parting.least_gap <= (100 if each[1] <= _SINGLE else 2) * each[1])
        return min(enough, key=lambda each: each[1], default=None)

    # The finding

    @property
    def reordered(self) -> bool:
        return any(each.shuffled for each in self.operands)

    def _proven_from(self, side: int, operator: Operator) -> set[Line | None]:
        """The lines from which this operator's was called, and then made a sound value."""
        sound = (each for each in self._values(side, self.paths[side].sound) if each.varies and not each.inside)
        return {each.caller for each in sound if (each.name, each.line) == (operator.name, operator.line)}

    def _origins(self, side: int) -> list[Value]:
        """Operators before the span that it may owe its fault to."""
        own, first, theirs = self.operands[side], self._steps(side)[0], self._steps(1 - side)[0]
        replaced = self._values(side, set(own.replaced).intersection(first.parents))
        found = [*own.shuffled, *own.absent, *(each for each in replaced if each.line and not each.varies)]
        # A line that has been right is given a value too soon, if the other side first adds something to that.
        if set(own.other.unmet).intersection(theirs.parents) and not replaced and self._proven_from(side, first):
            found += self._feeding(side)[:1]
        return found

    def _shown(self, side: int, seen: Evidence) -> list[Any]:
        """The surest operator first. Where arguments or a weight account for it, few others."""
        steps = self._steps(side)
        if self._arguments:
            return [self._arguments[1 + side]]
        numbers = [value for _, _, value in self._own_numbers(1e-6)[side]] if self._number_rows() else []
        if numbers and all(self._own_numbers(1e-6)):
            return [*numbers, steps[0]]
        if seen.cause == "initial-weights":
            path, names = self.paths[side], (seen.subject, seen.facts.get("other"))
            near = (*steps, *self._feeding(side))
            users = [e for e in near if any(w.name in names for w in path.weights_of([path.values.index(e)]))]
            return [*users[:1], *steps[:1]]
        origins, constants = self._origins(side), list(_as_written(self._constants(side)))
        moved = [each for each in self._values(side, self.spans[side]) if each.moves]
        numbers = [each for each in numbers if not self._proven_from(side, each)]
        others = _fairly(origins, self._feeding(side), constants[::-1], steps[1:], moved)
        return [*origins[:1], *numbers, *steps[:1], *others]

    def _called(self, side: int, shown: list[Any]) -> list[Any]:
        """A helper that was right when another line called it is less likely at fault than this call of it."""
        first = shown[0]
        proven = first.caller and not first.in_library and self._proven_from(side, first) - {first.caller}
        return [replace(first, line=first.caller, via=None), *shown] if proven else shown

    def _set_up(self, side: int) -> list[tuple[Line, list[str | float]]]:
        """The lines with literals that did not run in the call."""
        path = self.paths[side]
        ran = {line for each in path.values if each.kind == "made" for line in (each.line, each.caller)}
        return [each for call in path.graph.calls for each in call.literals if each[0] not in ran]

    def _loaded(self, x: Value, y: Value) -> list[Operator]:
        """The lines that gave the second side its weight `y`, unless it has loaded `x` and never uses that."""
        path, (mine, theirs) = self.paths[1], self.weights
        used = {n for each in path.values for n in each.parents}
        holders = [n for n, each in enumerate(path.values) if each.axes and each is not y and _related(x, each)]
        if holders and not used.intersection(holders):
            return []
        names = [(x.name, mine), (y.name, theirs), *((e.name, mine) for e in mine.holding(y)[:1] if e is not x)]
        line = naming_line(self._set_up(1), names)
        return [*([Operator(name="", line=line)] if line else []), *y.writers[:1]]

    def _set(self, side: int, operator: Value, rows: list[Row]) -> list[Operator]:
        """The line that spells out a setting of that operator, such as its module's constructor."""
        given = [(str(row[0]).split()[-1], row[1 + side]) for row in rows if type(row[1 + side]) in (float, str)]
        spelt = (each for call in self.paths[side].graph.calls for each in call.literals)
        lines = [line for line, own in spelt for key, value in given if value in own and key in line[1].lower()]
        attribute = f".{(operator.module or '').rpartition('.')[2]} "
        lines = [e for e in lines if e == operator.line] or [e for e in lines if attribute in e[1]] or lines
        return [Operator(name="", line=lines[0])] if len(lines) == 1 and lines != [operator.line] else []

    def evidence(self, weights: bool = True) -> Evidence:
        """A finding, with the operators as its explanation."""
        seen = (weights and self._wrong_weight()) or found("forward", "implementations")
        shown = [self._called(side, self._shown(side, seen)) for side in (0, 1)]
        operation = two_sided("part", shown, self.sides, gap=self.parting.gap, gaps=self.parting.gaps())
        rows = self._arguments[0] if self._arguments else self._number_rows() if seen.cause == "forward" else []
        x, y = self._whole_weights(0)
        related = [x, y] if x and y and _related(x, y) and seen.cause == "forward" else []
        subject = seen.subject or getattr(shown[1][0], "module", None) or None
        if pair := seen.facts.get("pair"):
            shown[1][:0] = self._loaded(*pair)
        elif rows:
            shown = [[*self._set(side, own[0], rows), *own] for side, own in enumerate(shown)]
        elif related and not (self.reordered or any(each.unmet for each in self.operands)):
            # Both are given the same values, so the order of the weight's is wrong, or else that of the input's.
            moved = [each for each in self._feeding(1) if each.moves and each.line]
            shown[1][:0] = moved[:1] if _in_order(*related) else self._loaded(*related)
        buffers = [next((e.name for e in lacking if e.kind == "stored"), None) for lacking in self._lacking]
        ended = [who for who, path in zip(self.sides, self.paths, strict=True) if not path.lost]
        operation = operation.but(
            rows=rows,
            lines=[line for who, own in zip(self.sides, shown, strict=True) for line in source_lines(who, own)],
            ends=ended[0] if len(ended) == 1 else None,
            buffers=buffers if all(buffers) else None,
            weights=[each.name for each in related],
            reordered=not rows and seen.cause == "forward" and self.reordered,
            nan=[who for side, who in enumerate(self.sides) if any(each.nan for each in self._steps(side))],
        )
        return seen.but(shares_weights=bool(self._sound_weights(1)), subject=subject).explained(operation)


def _is_constant(weight: Value) -> bool:
    return math.prod(weight.shape) > 1 and is_uniform(weight)


def _as_written(constants: list[Value]) -> Iterator[Value]:
    """With each buffer as the operators that filled it."""
    for value in constants:
        if value.kind == "stored":
            facts = ({name: getattr(each, name) for name in Operator.__struct_fields__} for each in value.writers[::-1])
            yield from (replace(value, **each, moves=False) for each in facts)
        elif value.kind != "weight":
            yield value


def _in_order(x: Value, y: Value) -> bool:
    return ordered_gap(x.whole, y.whole) < 1e-6


def _related(x: Value, y: Value) -> bool:
    return is_part_of(x, y) or is_part_of(y, x)


def _fairly(*lists: list[Any]) -> Iterator[Any]:
    """A line from each in turn."""
    distinct = [list({each.line: each for each in operators}.values()) for operators in lists]
    return (each for row in zip_longest(*distinct) for each in row if each)
