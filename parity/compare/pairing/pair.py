"""The same rank of both runs, at the same update: what most checks are given."""

import math
from dataclasses import dataclass

from parity.compare.closeness import elements, relative
from parity.compare.context import Context
from parity.compare.evidence import Row
from parity.compare.pairing.tensors import match_tensors
from parity.compare.runs import Rank
from parity.trace.schema import Values


@dataclass
class Gap:
    """A tensor that differs. The name is empty where only all tensors together are known."""

    name: str
    distance: float
    norms: list[float | None]


class Pair:
    def __init__(self, a: Rank, b: Rank, context: Context) -> None:
        self.a, self.b, self.context = a, b, context
        self.sides = (a, b)
        self._matched: tuple[tuple[int, int], dict[int, int]] = (0, 0), {}
        self._groups: dict[tuple[int, int], tuple[object, object, dict[tuple[int, int], int]]] = {}

    def ordered(self, a_first: bool) -> tuple[Rank, Rank]:
        return (self.a, self.b) if a_first else (self.b, self.a)

    @property
    def tensors(self) -> dict[int, int]:
        """For each tensor number of `a`, its number in `b`."""
        counts = len(self.a.tensors), len(self.b.tensors)
        if counts != self._matched[0]:
            self._matched = counts, match_tensors(self.a.tensors, self.b.tensors)
        return self._matched[1]

    @property
    def groups(self) -> dict[tuple[int, int], int]:
        """Each pair of the current optimizers' parameter groups that have a tensor in common, with one such tensor."""
        mine, theirs = self.a.optimizer.group_of, self.b.optimizer.group_of
        key = self.a.optimizer.number, self.b.optimizer.number
        known = self._groups.get(key)
        if known is None or known[0] is not mine or known[1] is not theirs:
            common = [(n, other) for n, other in self.tensors.items() if n in mine and other in theirs]
            known = self._groups[key] = mine, theirs, {(mine[n], theirs[other]): n for n, other in reversed(common)}
        return known[2]

    @property
    def same_gradients(self) -> bool:
        return self.a.update.gradients.digest == self.b.update.gradients.digest

    def gaps(self, a: Values, b: Values, one_sided: bool = False) -> list[Gap]:
        """The tensors that differ beyond the tolerance, furthest apart first.

        With `one_sided`, a tensor that only one side has here counts too.
        """
        if a.digest == b.digest:
            return []
        if a.detail is None or b.detail is None:
            count = sum(elements(tensor.layout) for tensor in self.a.tensors)
            whole = Gap("", relative(a.sketch, b.sketch), [a.sketch[0], b.sketch[0]])
            return [] if self.context.close(a.sketch, b.sketch, count) else [whole]
        mine, theirs = a.detail.summaries(), b.detail.summaries()
        sizes = {number: elements(self.a.tensors[number].layout) for number in mine}
        # A tensor that is all rounding error, as a key bias's gradient is, is judged against the typical element.
        typical = a.sketch[0] / math.sqrt(sum(sizes.values()) or 1)
        found = []
        for number, (digest, sketch) in mine.items():
            other = theirs.pop(self.tensors.get(number, -1), None)
            if other is None and one_sided:
                found.append(Gap(self.a.name(number), 1.0, [sketch[0], None]))
            elif other and other[0] != digest and not self.context.close(sketch, other[1], sizes[number], typical):
                found.append(Gap(self.a.name(number), relative(sketch, other[1]), [sketch[0], other[1][0]]))
        if one_sided:
            found += [Gap(self.b.name(number), 1.0, [None, sketch[0]]) for number, (_, sketch) in theirs.items()]
        return sorted(found, key=lambda gap: -gap.distance)


def gap_rows(gaps: list[Gap], what: str) -> list[Row]:
    return [[f"{what} of {gap.name or 'all tensors'}", *gap.norms] for gap in gaps[:3]]
