"""Whether a span goes wrong through what it is given: a mask, a table, a slice or a reshape that the other side lacks.

Sums that ignore order call such values sound. Here each is held to the other side's for one token, and in order.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from parity.compare.values.following import Index, Path, ordered_gap, telling
from parity.trace.values import Sums, Value


def is_uniform(value: Value) -> bool:
    size, signed, norm = value.whole[:3]
    return math.isclose(size**2, math.prod(value.shape) * norm**2) and math.isclose(size, abs(signed))


def _alike(x: Value, y: Value) -> bool:
    """Whether the same values should lie in the same order in both. Sums by token leave out where the tokens are."""
    mine, theirs = ([size for size in each.shape if size > 1] for each in (x, y))
    return mine[-1:] == theirs[-1:] if x.tokens and y.tokens else mine == theirs


class Operands:
    """What goes into one side's span."""

    other: "Operands"

    def __init__(self, path: Path, span: list[int]) -> None:
        self.path, self.values, self.tolerance = path, path.values, path.graph.tolerance
        self.given = {n for user in span for n in self.values[user].parents} - set(span)
        # A mask that hides nothing leaves the values as they were.
        for number in [n for n in self.given if self.values[n].varies and self.values[n].parents]:
            value, before = self.values[number], self.values[number].parents[0]
            if path.size(number) == path.size(before) and path.sums(number) == path.sums(before):
                self.given |= {n for n in value.parents if not self.values[n].varies}
        own = (n for n, each in enumerate(self.values) if each.call == path.token.call or not each.varies)
        self._means = Index((sums[0] / count, n, way) for n in own for way, (sums, count) in enumerate(self._sums(n)))

    def _sums(self, number: int) -> list[tuple[Sums, int]]:
        """For the token if they are known, and for the whole, each with how many elements they are of."""
        value = self.values[number]
        by_token = value.tokens and value.call == self.path.token.call
        found = [(self.path.sums(number), value.size)] if by_token else []
        return [each for each in (*found, (value.whole, math.prod(value.shape))) if each[1]]

    def _equals(self, number: int, ways: int = 1) -> dict[int, bool]:
        """The other side's values with its numbers, however often repeated, and whether each has them in order."""
        found: dict[int, bool] = {}
        for mine, m in self._sums(number)[:ways]:
            for _, other, way in self.other._means.near(mine[0] / m, self.tolerance):
                theirs, n = self.other._sums(other)[way]
                gaps = mine[1] / m - theirs[1] / n, mine[2] / m**0.5 - theirs[2] / n**0.5
                in_order = ordered_gap(mine, theirs) <= 100 * self.tolerance
                # Masks and positions differ in little but their order.
                if in_order or (telling(mine) and math.hypot(*gaps) <= self.tolerance * mine[2] / m**0.5):
                    found[other] = found.get(other) or in_order or m != n
        return found

    def _back(self, numbers: Iterable[int], is_odd: Callable[[int], bool]) -> list[int]:
        """Those that are odd, and the odd ones that lead to them."""
        odd, waiting = set(), list(numbers)
        while waiting:
            value = self.values[number := waiting.pop()]
            if number not in odd and value.kind in ("made", "opaque") and is_odd(number):
                odd.add(number)
                waiting += value.parents
        return sorted(odd)

    def _only_moves(self, number: int) -> bool:
        """It does no arithmetic on the input."""
        return self.values[number].moves or not self.values[number].varies

    def _is_absent(self, number: int) -> bool:
        return self._only_moves(number) and (is_uniform(self.values[number]) or not self._equals(number))

    def _is_out_of_order(self, number: int) -> bool:
        return not any(self._equals(number).values())

    @cached_property
    def unmet(self) -> list[int]:
        """Those that the other side's span is not given."""
        return [n for n in sorted(self.given) if not self.other.given.intersection(self._equals(n))]

    @cached_property
    def replaced(self) -> list[int]:
        """Those of them for which the other side is given something else."""
        mine, theirs = (each.path.graph.calls[each.path.token.call] for each in (self, self.other))
        instead = {self.other.values[n].varies for n in self.other.unmet}
        if mine.tokens != theirs.tokens:  # Another batch has other masks and positions anyway.
            instead -= {False}
        return [n for n in self.unmet if self.values[n].varies in instead]

    @cached_property
    def absent(self) -> list[Value]:
        """The operators that made those, from the last value that the other side has."""
        odd = (self.values[n] for n in self._back(self.replaced, self._is_absent))
        return [each for each in odd if each.parents or not is_uniform(each)]

    @cached_property
    def shuffled(self) -> list[Value]:
        """The operators that first put values in another order, which both sides had in the same."""
        for number in self._back(self.given, self._is_out_of_order):
            if any(_alike(self.values[number], self.other.values[n]) for n in self._equals(number, 2)):
                odd = self._back([number], lambda n: self._is_out_of_order(n) and (n == number or self._only_moves(n)))  # noqa: B023
                starts = {n for each in odd for n in self.values[each].parents} - set(odd)
                # Parts that the other side never holds apart are found vector by vector, and have no order to lose.
                whole = (n for n in starts if self._equals(n) or n not in self.path.found)
                return [] if any(map(self._is_out_of_order, whole)) else [self.values[n] for n in odd]
        return []


def operands(paths: tuple[Path, Path], spans: list[list[int]]) -> tuple[Operands, Operands]:
    mine, theirs = map(Operands, paths, spans)
    mine.other, theirs.other = theirs, mine
    return mine, theirs
