"""The same rank of both runs, at the same update: what every check is given."""

import math
from dataclasses import dataclass, field

from parity.compare.matching import match_tensors
from parity.compare.numbers import Tolerance, elements, relative
from parity.compare.runs import Rank, Run
from parity.trace.format import Record, unpack


@dataclass
class Shared:
    """What the checks of one comparison have in common."""

    runs: tuple[Run, Run]
    tolerance: Tolerance
    inexact: bool = False
    """Whether the tolerance has been needed."""
    notes: dict[str, str] = field(default_factory=dict)

    def note(self, topic: str, text: str) -> None:
        """Remember a difference that changed nothing, once for each topic."""
        self.notes.setdefault(topic, text)

    def close(self, a: list[float], b: list[float], count: int = 1, floor: float = 0.0) -> bool:
        allowed = self.tolerance.allows(a, b, count, floor)
        self.inexact = self.inexact or allowed
        return allowed


@dataclass
class Difference:
    name: str
    distance: float
    norms: list[float | None]


class Pair:
    def __init__(self, a: Rank, b: Rank, shared: Shared) -> None:
        self.a, self.b, self.shared = a, b, shared
        self.sides = (a, b)
        self._matched: tuple[tuple[int, int], dict[int, int]] = (0, 0), {}
        self.groups: dict[tuple[int, int], tuple[object, object, dict[tuple[int, int], int]]] = {}
        """A cache of which parameter groups correspond."""

    @property
    def tensors(self) -> dict[int, int]:
        """For each tensor number of `a`, its number in `b`."""
        counts = len(self.a.tensors), len(self.b.tensors)
        if counts != self._matched[0]:
            self._matched = counts, match_tensors(self.a.tensors, self.b.tensors)
        return self._matched[1]

    def differing(self, a: Record, b: Record, one_sided: bool = False) -> list[Difference]:
        """The tensors of a stage that differ beyond the tolerance, furthest apart first.

        With `one_sided`, a tensor that only one side's stage has counts too.
        """
        if a["digest"] == b["digest"]:
            return []
        if "detail" not in a or "detail" not in b:
            count = sum(elements(tensor["layout"]) for tensor in self.a.tensors)
            whole = Difference("", relative(a["sketch"], b["sketch"]), [a["sketch"][0], b["sketch"][0]])
            return [] if self.shared.close(a["sketch"], b["sketch"], count) else [whole]
        mine, theirs = unpack(a["detail"]), unpack(b["detail"])
        sizes = {number: elements(self.a.tensors[number]["layout"]) for number in mine}
        # A tensor that is all rounding error, as a key bias's gradient is, is judged against the typical element.
        typical = a["sketch"][0] / math.sqrt(sum(sizes.values()) or 1)
        found = []
        for number, (digest, sketch) in mine.items():
            other = theirs.pop(self.tensors.get(number, -1), None)
            if other is None and one_sided:
                found.append(Difference(self.a.name(number), 1.0, [sketch[0], None]))
            elif other and other[0] != digest and not self.shared.close([*sketch], [*other[1]], sizes[number], typical):
                found.append(Difference(self.a.name(number), relative(sketch, other[1]), [sketch[0], other[1][0]]))
        if one_sided:
            found += [Difference(self.b.name(number), 1.0, [None, sketch[0]]) for number, (_, sketch) in theirs.items()]
        return sorted(found, key=lambda difference: -difference.distance)


def tensor_rows(found: list[Difference], what: str) -> list[list[object]]:
    return [[f"{what} of {difference.name or 'all tensors'}", *difference.norms] for difference in found[:3]]
