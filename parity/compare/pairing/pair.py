"""The same rank of both runs, at the same update: what most checks are given."""

from parity.compare.context import Context
from parity.compare.pairing.gaps import Gap, find_gaps
from parity.compare.pairing.tensors import Matching
from parity.compare.runs import Rank
from parity.console import some
from parity.trace.schema import Values


class Pair:
    def __init__(self, a: Rank, b: Rank, context: Context) -> None:
        self.a, self.b, self.context = a, b, context
        self.sides = (a, b)
        self._matched = (0, 0), Matching([], [])
        self._groups: dict[tuple[int, int], tuple[object, object, dict[tuple[int, int], int]]] = {}

    def ordered(self, a_first: bool) -> tuple[Rank, Rank]:
        return (self.a, self.b) if a_first else (self.b, self.a)

    @property
    def _matching(self) -> Matching:
        counts = len(self.a.tensors), len(self.b.tensors)
        if counts != self._matched[0]:
            self._matched = counts, Matching(self.a.tensors, self.b.tensors)
        return self._matched[1]

    @property
    def tensors(self) -> dict[int, int]:
        """For each tensor number of `a`, its number in `b`."""
        return self._matching.numbers

    @property
    def twins(self) -> set[int]:
        return self._matching.twins

    @property
    def same_numbers(self) -> bool:
        return self._matching.same_numbers

    @property
    def optimizers(self) -> list[tuple[int, int]]:
        """The numbers of those that have made the same updates."""
        return list(self._groups)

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

    def count_tensors(self) -> None:
        self.context.covered.tensors = max(self.context.covered.tensors, len(self.tensors))
        for side, paired in ((self.a, set(self.tensors)), (self.b, set(self.tensors.values()))):
            alone = [
                side.name(n) for n, tensor in enumerate(side.tensors) if n not in paired and tensor.kind != "cache"
            ]
            if alone:
                self.context.leave(f"{some(alone)}, which only {side.who} has", one_sided=True)

    def gaps(self, a: Values, b: Values, one_sided: bool = False, weights: bool = False) -> list[Gap]:
        """The tensors that differ beyond the tolerance, furthest apart first.

        With `one_sided`, a tensor that only one side has here counts too.
        """
        return find_gaps(self, a, b, one_sided, weights)
