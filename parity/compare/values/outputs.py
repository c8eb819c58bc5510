"""Matches two models' outputs by example and position, however each was batched, padded, packed or cached."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from statistics import median

from parity.trace.values import Call, Observed, Sketch

_MOST_MEASURED = 64


@dataclass(frozen=True, eq=False)
class Row:
    """One vector of an output."""

    sketch: Sketch
    call: int
    example: int
    """Its place in the batch."""
    position: int = 0
    """In its example, with the padding."""
    token: float | None = None
    context: tuple[float, ...] = ()
    """The last few tokens, through earlier calls if this one decodes a single token."""
    key: Hashable = None
    """The whole example and the position without padding, where the call shows those."""
    at_an_end: bool = False
    """Whether it may be padding that no mask has marked."""
    prompt: tuple[int, int] | None = None
    """For a token that is decoded after a prompt: that prompt's call, and the tokens up to this one."""

    @property
    def sequence(self) -> tuple[int, int]:
        return self.prompt[0] if self.prompt else self.call, self.example

    @property
    def place(self) -> int:
        return self.prompt[1] if self.prompt else self.position


@dataclass
class Field:
    """One of a model's outputs, over all calls."""

    name: str
    shape: tuple[int, ...]
    of_the_batch: bool
    main: bool
    rows: list[Row] = field(default_factory=list)


def _rows(calls: list[Call]) -> Iterator[dict[int, Row]]:
    """For each call, a row with no sketch for each token that is not padding."""
    contexts: dict[int, tuple[float, ...]] = {}
    prompt: tuple[int, int] | None = None
    for number, call in enumerate(calls):
        rows, padding, decodes = {}, set(call.padding), call.of_tokens and call.length == 1
        prompt = prompt and (prompt[0], prompt[1] + 1) if decodes else (number, call.length - 1)
        for example in range(len(call.tokens) // call.length):
            start, context = example * call.length, contexts.get(example, ()) if decodes else ()
            places = [place for place in range(start, start + call.length) if place not in padding]
            tokens = [call.tokens[place] for place in places]
            runs, whole = [len(list(run)) for _, run in groupby(tokens)], hash(tuple(tokens))
            for rank, (place, token) in enumerate(zip(places, tokens, strict=True)):
                context = (*context[-2:], token)
                end = call.of_tokens and not padding and not runs[0] <= rank < len(tokens) - runs[-1]
                key = None if decodes else (whole, rank)
                rows[place] = Row(
                    [], number, example, place - start, token, context, key, end, prompt if decodes else None
                )
            contexts[example] = context
        yield rows


def fields(observed: Observed) -> list[Field]:
    """The main one is the first that the last model gives for each example."""
    last = observed.calls[-1]
    main = last.model, next((each.name for each in sorted(last.outputs, key=lambda each: not each.places)), None)
    found: dict[Hashable, Field] = {}
    for number, (call, rows) in enumerate(zip(observed.calls, _rows(observed.calls), strict=True)):
        for output in call.outputs:
            facts = output.name, tuple(output.shape), not output.places, (call.model, output.name) == main
            own = found.setdefault((call.model, *facts), Field(*facts)).rows
            if not output.places:
                own.append(Row(output.rows[0], number, 0, key=tuple(call.tokens)))
            for place, sketch in zip(output.places, output.rows, strict=False):
                if place in rows:
                    own.append(replace(rows[place], sketch=sketch))
    return sorted(found.values(), key=lambda each: not each.main)


def _is_nan(row: Row) -> bool:
    return math.isnan(row.sketch[0])


def _typical(*sides: list[Row]) -> float:
    return median([row.sketch[0] for rows in sides for row in rows if not _is_nan(row)] or [0])


def gap(x: Row, y: Row, typical: float) -> float:
    """A row that is near zero is measured against a typical one."""
    if _is_nan(x) or _is_nan(y):
        return 0.0 if _is_nan(x) and _is_nan(y) else math.inf
    distance = max(math.dist(x.sketch[1:], y.sketch[1:]) / 2, abs(x.sketch[0] - y.sketch[0]))
    return distance and distance / max(x.sketch[0], y.sketch[0], typical)


def _in_step(mine: list[Row], theirs: list[Row]) -> bool:
    def place(row: Row) -> Hashable:
        return row.example, row.position, row.token, row.key

    return list(map(place, mine)) == list(map(place, theirs))


class _Lookup:
    def __init__(self, rows: list[Row], limit: float, typical: float) -> None:
        self.limit, self.typical = limit, typical
        self.groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in sorted(rows, key=self._order):
            for label in (("key", row.key), ("token", row.token), "any"):
                self.groups[label].append(row)

    @staticmethod
    def _order(row: Row) -> float:
        return math.inf if _is_nan(row) else row.sketch[0]

    def label(self, row: Row) -> Hashable:
        """The most that both sides know of where this row belongs."""
        known = [("key", row.key)] * (row.key is not None) + [("token", row.token)]
        return next((label for label in known if label in self.groups), "any")

    def find(self, row: Row) -> Row | None:
        group, norm = self.groups[self.label(row)], self._order(row)
        reach = 0 if _is_nan(row) else 2 * self.limit * max(norm, self.typical)
        first = bisect_left(group, norm - reach, key=self._order)
        near = takewhile(lambda other: self._order(other) <= norm + reach, (group[n] for n in range(first, len(group))))
        return next((other for other in near if gap(row, other, self.typical) <= self.limit), None)


def _are_padding(rows: list[Row]) -> bool:
    """One token, in runs at the ends of examples. A first or last token that is wrong makes no run."""
    runs = Counter((row.call, row.example) for row in rows)
    return all(row.at_an_end for row in rows) and len({row.token for row in rows}) == 1 and max(runs.values()) > 1


@dataclass
class Matched:
    """Of one output of each side."""

    fields: tuple[Field, Field]
    gaps: list[float] = field(default_factory=list)
    """Of the rows that agree."""
    wrong: tuple[list[Row], list[Row]] = ([], [])
    alone: tuple[list[Row], list[Row]] = ([], [])
    """Rows that the other side was not asked for."""
    pairs: list[tuple[Row, Row]] = field(default_factory=list)
    """Some wrong rows, each with its likeliest counterpart."""
    distance: float | None = None
    other_inputs: bool = False
    unordered: bool = False
    """Whether rows were matched by value alone, as the models' inputs are not alike."""
    nan: bool = False

    @property
    def differs(self) -> bool:
        return any(self.wrong)


def _counterparts(wrong: tuple[list[Row], list[Row]], typical: float) -> list[tuple[Row, Row]]:
    def likeness(x: Row, y: Row) -> tuple[bool, int]:
        shared = takewhile(lambda both: both[0] == both[1], zip(x.context[::-1], y.context[::-1], strict=False))
        return x.key is not None and x.key == y.key, len(list(shared))

    def best(x: Row) -> Row:
        return max(wrong[1][:4096], key=lambda y: (likeness(x, y), -gap(x, y, typical)))

    pairs = [(x, best(x)) for x in wrong[0][:_MOST_MEASURED]] if wrong[1] else []
    sure = [(x, y) for x, y in pairs if likeness(x, y)[0] or likeness(x, y)[1] == min(len(x.context), len(y.context))]
    return sure or pairs[:1]


def _by_lookup(matched: Matched, limit: float, typical: float) -> None:
    sides = [each.rows for each in matched.fields]
    wrong: list[list[Row]] = [[], []]
    left: list[list[Row]] = [[], []]
    for side, (rows, others) in enumerate((sides, sides[::-1])):
        lookup, gaps = _Lookup(others, limit, typical), []
        for row in rows:
            label = lookup.label(row)
            if matched.fields[side].of_the_batch and label != ("key", row.key):
                continue
            if other := lookup.find(row):
                gaps.append(gap(row, other, typical))
                matched.unordered |= label == "any"
            else:
                (wrong if label == ("key", row.key) else left)[side].append(row)
        matched.gaps = max(matched.gaps, gaps, key=len)
    if any(wrong):
        matched.wrong, matched.alone = (wrong[0], wrong[1]), (left[0], left[1])
    elif all(left) and not any(map(_are_padding, left)):
        matched.wrong = left[0], left[1]
        mine, theirs = (Counter(row.token for row in rows if not row.at_an_end) for rows in left)
        whole_examples = all(row.key is not None for rows in left for row in rows)
        matched.other_inputs = whole_examples and not (mine <= theirs or theirs <= mine)
    else:
        matched.alone = left[0], left[1]


def _match(x: Field, y: Field, limit: float) -> Matched:
    matched, typical = Matched((x, y)), _typical(x.rows, y.rows)
    matched.nan = any(map(_is_nan, x.rows)) and any(map(_is_nan, y.rows))
    if _in_step(x.rows, y.rows):
        gaps = [(gap(mine, theirs, typical), mine, theirs) for mine, theirs in zip(x.rows, y.rows, strict=True)]
        matched.gaps = [each for each, _, _ in gaps if each <= limit]
        matched.pairs = [(mine, theirs) for each, mine, theirs in gaps if each > limit]
        matched.wrong = [mine for mine, _ in matched.pairs], [theirs for _, theirs in matched.pairs]
    else:
        _by_lookup(matched, limit, typical)
        matched.pairs = _counterparts(matched.wrong, typical)
    if matched.pairs:
        matched.distance = math.hypot(*(gap(*pair, typical) for pair in matched.pairs)) / len(matched.pairs) ** 0.5
    return matched


@dataclass
class Outputs:
    matched: list[Matched]
    unpaired: tuple[list[Field], list[Field]]

    @property
    def difference(self) -> Matched | None:
        return next((each for each in self.matched if each.differs), None)

    @property
    def comparable(self) -> bool:
        """Whether all of the main output of at least one side has a counterpart."""
        mains = [any(each.fields[side].main and each.gaps for each in self.matched) for side in (0, 1)]
        return any(
            main and not any(each.main for each in rest) for main, rest in zip(mains, self.unpaired, strict=True)
        )

    @property
    def largest_gap(self) -> float:
        return max((each for matched in self.matched for each in matched.gaps), default=0.0)


def match_outputs(a: Observed, b: Observed, limit: float) -> Outputs:
    """Outputs of one shape are paired by name, and then in order. Value decides only among as many on each side."""
    mine, theirs, matched = fields(a), fields(b), []

    def alike(x: Field, others: list[Field]) -> list[Field]:
        return [y for y in others if (x.shape, x.of_the_batch) == (y.shape, y.of_the_batch)]

    def named_alike(x: Field, y: Field) -> bool:
        return x.name == y.name and not x.name.isdigit()

    for x in sorted(mine, key=lambda x: not any(named_alike(x, y) for y in alike(x, theirs))):
        if others := sorted(alike(x, theirs), key=lambda y: not named_alike(x, y)):
            free = len(others) == len(alike(x, mine)) and not (named_alike(x, others[0]) or x.name == others[0].name)
            tried = [_match(x, y, limit) for y in others[: None if free else 1]]
            matched.append(min(tried, key=lambda each: each.differs))
            mine = [each for each in mine if each is not x]
            theirs = [each for each in theirs if each is not matched[-1].fields[1]]
    return Outputs(matched, (mine, theirs))


@dataclass(frozen=True)
class Wrong:
    """Which of one side's examples are wrong, counted from 0 in the order that it was given them."""

    side: int
    examples: list[int]
    of: int
    positions: list[int]
    """Those that are wrong in any example. Empty where an example has one output."""
    onwards: bool
    """Whether every later position of those examples is wrong too."""


def which_are_wrong(matched: Matched) -> Wrong:
    """As the side sees it that has whole examples, and keeps them apart."""

    alone = {*matched.alone[0], *matched.alone[1]}
    compared = [[row for row in each.rows if row not in alone] for each in matched.fields]

    def examples(side: int) -> Counter[tuple[int, int]]:
        return Counter(row.sequence for row in compared[side])

    side = max((0, 1), key=lambda n: (bool(matched.wrong[n]), median(examples(n).values()) > 1, len(examples(n))))
    sequences, rows = dict.fromkeys(row.sequence for row in matched.fields[side].rows), matched.wrong[side]
    numbers = {sequence: number for number, sequence in enumerate(sequences)}
    wrong = {row.sequence for row in rows}
    positions = sorted({row.place for row in rows}) if max(examples(side).values()) > 1 else []
    later = (row for row in compared[side] if positions and row.place >= positions[0])
    onwards = sum(row.sequence in wrong for row in later) == len(rows)
    return Wrong(side, sorted(map(numbers.__getitem__, wrong)), len(numbers), positions, onwards)


@dataclass(frozen=True)
class Rounding:
    """How far a side's real outputs lie from its widened ones."""

    usual: float
    """Nine rows in ten lie nearer. Rounding may send the odd token to another expert."""
    worst: float
    worst_row: Row | None
    epsilon: float


def rounding(real: Observed, wide: Observed) -> Rounding:
    """As far as both were given the same tokens: rounding may change which one is generated."""
    alike = takewhile(
        lambda both: both[0].tokens == both[1].tokens or not both[0].of_tokens,
        zip(real.calls, wide.calls, strict=False),
    )
    count, gaps = len(list(alike)), []
    others = {(each.name, each.shape, each.main): each for each in fields(wide)}
    for x in fields(real):
        if (y := others.get((x.name, x.shape, x.main))) and x.main:
            typical, both = _typical(y.rows), zip(x.rows, y.rows, strict=False)
            gaps += [(gap(mine, theirs, typical), mine) for mine, theirs in both if mine.call < count]
    gaps.sort(key=lambda each: each[0])
    epsilon = max(
        each for call in real.calls + wide.calls for each in (call.epsilon, *(o.epsilon for o in call.outputs))
    )
    return Rounding(gaps[len(gaps) * 9 // 10][0], *gaps[-1], epsilon) if gaps else Rounding(0.0, 0.0, None, epsilon)
