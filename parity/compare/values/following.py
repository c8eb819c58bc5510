"""Follows one token's values through two implementations, to where each leaves the other for good.

A value is sound if the other side has one with the same sums, or if it leads to one that is sound.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from parity.trace.values import Observed, Sums, Value

_MOST_TRIED, _LOOKAHEAD = 8, 60
_RELATED = 0.6
"""Unrelated values lie about 1.4 apart."""


class Token(NamedTuple):
    call: int
    slot: int
    """Its place among those that were followed."""


def agree(x: Sums, y: Sums, tolerance: float, scale: float = 1.0) -> bool:
    sizes = x[0], x[0], x[2]
    return all(abs(x[n] - y[n] * scale) <= tolerance * sizes[n] for n in range(3))


def ordered_gap(x: Sums, y: Sums) -> float:
    return math.dist(x[3:], y[3:]) / 2 / (max(x[2], y[2]) or 1)


def unordered_gap(x: Sums, y: Sums) -> float:
    """Each sum is a projection too, on a direction that ignores order."""
    return math.dist(x[:2], y[:2]) / 2**0.5 / (max(x[2], y[2]) or 1)


def _is_whole(number: float) -> bool:
    return abs(number - round(number)) < 1e-9 * number or not number


def telling(sums: Sums) -> bool:
    """Zeros, ones and masks are the same by chance."""
    return math.isfinite(sums[0]) and not (_is_whole(sums[0]) and _is_whole(sums[2] ** 2))


class Index:
    def __init__(self, entries: Iterable[tuple[float, int, int]]) -> None:
        self.entries = sorted(entry for entry in entries if math.isfinite(entry[0]))
        self.keys = [entry[0] for entry in self.entries]

    def near(self, key: float, tolerance: float) -> list[tuple[float, int, int]]:
        return self.entries[
            bisect_left(self.keys, key * (1 - tolerance)) : bisect_right(self.keys, key * (1 + tolerance))
        ]


class Graph:
    """One side's values, held against the other's."""

    other: "Graph"

    def __init__(self, observed: Observed, tolerance: float) -> None:
        self.calls, self.values, self.tolerance = observed.calls, observed.values, tolerance
        numbered = list(enumerate(self.values))
        self._tokens = Index((sums[0], n, slot) for n, each in numbered for slot, sums in enumerate(each.tokens))
        self._wholes = Index((each.whole[0], n, 0) for n, each in numbered)
        self._rows = Index((row, n, 0) for n, each in numbered for row in each.rows)
        self.of_call: dict[int, list[int]] = {}
        for number, value in numbered:
            self.of_call.setdefault(value.call, []).append(number)

    def tokens(self) -> Iterator[Token]:
        return (Token(call, slot) for call in self.of_call for slot in range(len(self.calls[call].followed)))

    def neighbours(self, token: Token) -> list[float | None]:
        call = self.calls[token.call]
        place = call.followed[token.slot]
        inside = [
            (n, n // call.length == place // call.length and n not in call.padding) for n in (place - 1, place + 1)
        ]
        return [call.tokens[n] if is_there and call.of_tokens else None for n, is_there in inside]

    def partners(self, number: int, token: Token) -> list[tuple[int, Token]]:
        """The other side's values that are the same for one of its tokens."""
        value, other = self.values[number], self.other
        if value.call != token.call or not value.tokens:
            return []
        sums = value.tokens[token.slot]
        if value.kind != "input" and not (telling(sums) and (value.size > 3 or self.tolerance <= 1e-9)):
            return []
        near = ((n, other.values[n], slot) for _, n, slot in other._tokens.near(sums[0], self.tolerance))
        return [(n, Token(each.call, slot)) for n, each, slot in near if agree(sums, each.tokens[slot], self.tolerance)]

    def same_as(self, value: Value) -> list[Value]:
        """The other side's values with the same sums over the whole tensor."""
        near = (self.other.values[n] for _, n, _ in self.other._wholes.near(value.whole[0], self.tolerance))
        return [each for each in near if agree(value.whole, each.whole, self.tolerance)]

    def is_found(self, number: int, token: Token) -> bool:
        value = self.values[number]
        if self.partners(number, token) or (telling(value.whole) and self.same_as(value)):
            return True
        # Experts take their tokens in groups, which show only vector by vector.
        each = len(value.rows) // len(value.tokens) if value.tokens else 0
        rows = value.rows[each * token.slot : each * (token.slot + 1)] if each else value.rows
        rows = [row for row in rows if math.isfinite(row) and not _is_whole(row)]
        return bool(rows) and self.tolerance <= 1e-9 and all(self.other._rows.near(row, self.tolerance) for row in rows)

    def last_found(self, token: Token) -> tuple[int, set[Token]]:
        """How far into its call the token is still found, and which of the other side's it is there."""
        numbers = self.of_call[token.call]
        for number in reversed(numbers):
            if partners := self.partners(number, token):
                return number - numbers[0], {each for _, each in partners}
        return -1, set()

    def behind(self, numbers: Iterable[int], within: set[int] | None = None) -> set[int]:
        """Those values, and all that lead to them."""
        found = set(numbers)
        waiting = list(found)
        while waiting:
            new = {n for n in self.values[waiting.pop()].parents if n not in found and (within is None or n in within)}
            found |= new
            waiting += new
        return found


class Path:
    """One token's way through one side."""

    def __init__(self, graph: Graph, token: Token, to_the_loss: bool) -> None:
        self.graph, self.token, self.values = graph, token, graph.values
        self.numbers = graph.of_call[token.call]
        ends = [n for n in self.numbers if self.values[n].output or (to_the_loss and self.values[n].loss)]
        self.end = max(ends, default=self.numbers[-1])
        self.found = {n for n in self.numbers if graph.is_found(n, token)}
        self.sound = graph.behind(self.found)
        self.unsound = graph.behind(ends) - self.sound
        mine = (n for n in self.numbers if n in self.unsound)
        self.lost = [n for n in mine if self.values[n].varies and self.values[n].kind != "input"]
        """The unsound values that come from the input, and lead to an output or the loss."""

    @property
    def depth(self) -> float:
        return self.lost[0] - self.numbers[0] if self.lost else len(self.numbers)

    def sums(self, number: int) -> Sums:
        value = self.values[number]
        return value.tokens[self.token.slot] if value.tokens and value.call == self.token.call else value.whole

    def size(self, number: int) -> tuple[bool, int]:
        value = self.values[number]
        return bool(value.tokens), value.size or math.prod(value.shape)

    def uses_a_whole_weight(self, value: Value) -> Value | None:
        """As it is: not a part that was looked up, as a position's embedding is, nor something computed from it."""
        whole = []
        for given in (self.values[n] for n in value.parents if not self.values[n].varies):
            source = given
            while source.moves and source.parents:
                source = self.values[source.parents[0]]
            if source.kind == "weight" and math.prod(source.shape) == math.prod(given.shape):
                whole.append(source)
        return max(whole, key=lambda weight: len(weight.axes), default=None)

    def constants(self, numbers: Iterable[int]) -> set[int]:
        """What those values are made from, besides the input."""
        parents = (n for number in numbers for n in self.values[number].parents)
        return self.graph.behind(n for n in parents if not self.values[n].varies)

    def weights_of(self, numbers: Iterable[int]) -> list[Value]:
        return [self.values[n] for n in sorted(self.constants(numbers)) if self.values[n].kind == "weight"]


def _distance(pairs: list[tuple[Sums, Sums]]) -> float:
    """Over several tokens, as one token's few sums can lie close by chance."""
    count = len(pairs) ** 0.5
    norms = math.hypot(*(abs(x[2] - y[2]) / (max(x[2], y[2]) or 1) for x, y in pairs)) / count
    ordered, loosely = (math.hypot(*(gap(x, y) for x, y in pairs)) / count for gap in (ordered_gap, unordered_gap))
    in_another_order = ordered > _RELATED and loosely < (_RELATED / 3 if len(pairs) > 2 else 1e-3)
    return max(norms, loosely if in_another_order else ordered)


@dataclass
class Parting:
    paths: tuple[Path, Path]
    slots: list[tuple[int, int]]
    """Of this token on each side, and of some others in the same calls that part too."""

    def _distance(self, x: int, y: int) -> float:
        (a, b), mine, theirs = self.paths, self.paths[0].values[x], self.paths[1].values[y]
        if a.size(x) != b.size(y) or not (mine.floating and theirs.floating and telling(a.sums(x))):
            return math.inf
        if not mine.tokens:
            return _distance([(mine.whole, theirs.whole)])
        pairs = [(mine.tokens[i], theirs.tokens[j]) for i, j in self.slots]
        return _distance(pairs[:1] if pairs[0] == pairs[-1] else pairs)

    @property
    def parts(self) -> bool:
        return any(path.lost for path in self.paths)

    def _span_to(self, side: int, end: int) -> list[int]:
        return sorted(self.paths[side].graph.behind([end], set(self.paths[side].lost)))

    @cached_property
    def _candidates(self) -> list[tuple[float, int, int]]:
        """Each pair of unsound values with its gap, the earliest first."""
        mine, theirs = ([n for n in path.lost[:_LOOKAHEAD] if path.size(n)[1] > 3] for path in self.paths)
        order = sorted((i + j, x, y) for i, x in enumerate(mine) for j, y in enumerate(theirs))
        return [(gap, x, y) for _, x, y in order if (gap := self._distance(x, y)) < math.inf]

    @property
    def least_gap(self) -> float:
        return min((gap for gap, _, _ in self._candidates), default=math.inf)

    @cached_property
    def _again(self) -> tuple[float, int, int] | None:
        """The first unsound values that are counterparts, with their gap.

        Values on the way there can lie close too, so it is best if as many weights have gone into both.
        """
        mine, theirs = ({n: self._weighed(side, n) for n in self.paths[side].lost[:_LOOKAHEAD]} for side in (0, 1))
        soon, least = list(dict.fromkeys(mine.values()))[:4], self.least_gap
        limit = min(_RELATED if len(self.slots) > 2 else _RELATED / 3, 1000 * least)
        near = [each for each in self._candidates if each[0] <= limit]
        balanced = [(gap, x, y) for gap, x, y in self._candidates if mine[x] == theirs[y] and mine[x] in soon]
        choices = (
            [each for each in balanced if each[0] <= limit],
            near if least < _RELATED / 30 else [],
            [(math.inf, x, y) for _, x, y in balanced if mine[x]],
            near,
        )
        return next(chain(*choices), None)

    def _weighed(self, side: int, end: int) -> int:
        return sum(math.prod(each.shape) for each in self.paths[side].weights_of(self._span_to(side, end)))

    @property
    def gap(self) -> float | None:
        return self._again[0] if self._again and self._again[0] < math.inf else None

    def span(self, side: int) -> list[int]:
        """The values among which the fault lies: from the first that is not sound, to where the sides meet again."""
        path = self.paths[side]
        if self._again:
            return self._span_to(side, self._again[2] if side else self._again[1])
        # A large fault leaves no counterparts, but the next layer with weights ends the step that has it.
        weighted = next((n for n in path.lost if path.weights_of([n])), math.inf)
        return [n for n in path.lost[:_LOOKAHEAD] if n <= weighted] or [path.end]

    def gaps(self) -> list[tuple[int, float]]:
        """Along the second side, for the values that have a counterpart."""
        a, b = self.paths
        sizes: dict[tuple[bool, int], list[int]] = {}
        for x in a.numbers:
            sizes.setdefault(a.size(x), []).append(x)
        own = [
            y
            for y in b.numbers
            if b.values[y].tokens and not (b.values[y].moves or b.values[y].inside) and b.size(y)[1] > 3
        ]
        found = []
        for y in own[:: 1 + len(own) // 300]:
            mine = (x for x in sizes.get(b.size(y), ()) if a.values[x].varies)
            least = min((self._distance(x, y) for x in mine), default=math.inf)
            if least < _RELATED or b.values[y].output:
                found.append((y - b.numbers[0] + 1, min(least, 1.0)))
        return found


def graphs(a: Observed, b: Observed, tolerance: float) -> tuple[Graph, Graph]:
    mine, theirs = Graph(a, tolerance), Graph(b, tolerance)
    mine.other, theirs.other = theirs, mine
    return mine, theirs


def same_tokens(a: Graph, b: Graph) -> list[tuple[Token, Token]]:
    """The first to part come first. Each is the other's last partner, as padding never is."""
    mine, theirs = ({token: graph.last_found(token) for token in graph.tokens()} for graph in (a, b))

    def alike(x: Token, y: Token) -> bool:
        return all(m is None or n is None or m == n for m, n in zip(a.neighbours(x), b.neighbours(y), strict=True))

    mutual = [(x, y) for x, (_, partners) in mine.items() for y in sorted(partners) if x in theirs[y][1]]
    pairs = [pair for pair in mutual if alike(*pair)] or mutual
    return sorted(pairs, key=lambda pair: mine[pair[0]][0] + theirs[pair[1]][0])


def find_parting(a: Observed, b: Observed, tolerance: float, to_the_loss: bool = False) -> Parting | None:
    """If neither side has a value that is lost, their outputs can differ only in order."""
    both = graphs(a, b, tolerance)
    pairs = same_tokens(*both)
    tried = dict.fromkeys(pairs[: _MOST_TRIED // 2] + pairs[:: 1 + 2 * len(pairs) // _MOST_TRIED])
    paths = [(Path(both[0], x, to_the_loss), Path(both[1], y, to_the_loss)) for x, y in tried]
    parted = [pair for pair in paths if pair[0].lost or pair[1].lost]
    if not paths:
        return None
    first, second = min(parted or paths, key=lambda pair: pair[0].depth + pair[1].depth)
    same_calls = ((x.slot, y.slot) for x, y in pairs if (x.call, y.call) == (first.token.call, second.token.call))
    return Parting((first, second), list(dict.fromkeys([(first.token.slot, second.token.slot), *same_calls]))[:4])
