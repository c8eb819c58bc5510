"""Each run's whole model, put together from what its ranks hold, and which tensor of one is which of the other.

Names say little here: two stages of a pipeline may both have a `0.weight`. But replicas of a tensor have the same
values from start to end, and nothing else does.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import accumulate, product

from parity.compare.matching import match_tensors
from parity.compare.runs import ParamId, Rank, Run, TensorSpec
from parity.trace.balance import shape
from parity.trace.reader import Trace

Kind = tuple[bool, str]
"""Whether a tensor is trained, and its shape."""
Slices = dict[str, dict[str, tuple[int, int, list[tuple[int, int]]]]]
"""As in `RecordConfig.slices`."""


def _held(run: Run) -> Iterator[tuple[Rank, TensorSpec, tuple[str, str, int]]]:
    """Each rank's tensors, with what tells replicas from namesakes."""
    for rank in run.ranks.values():
        final = rank.final_values()
        for tensor in rank.tensors:
            yield rank, tensor, (tensor.layout, tensor.digest, final.get(tensor.number, tensor.summary)[0])


def _kind(rank: Rank, tensor: TensorSpec) -> Kind:
    return tensor.number in rank.trained, tensor.layout.partition("[")[2]


class WholeModel:
    def __init__(self, run: Run, by_value: set[Kind] | None = None) -> None:
        """Tensors of these kinds, or else of all, are told apart by their values. The rest go by name."""
        self.run = run
        self.tensors: list[TensorSpec] = []
        self.ids: list[ParamId] = []
        self.kinds: list[Kind] = []
        self.numbers: dict[int, dict[int, int]] = {number: {} for number in run.ranks}
        """For each rank: a tensor's place in the whole, by the rank's own number."""
        places: dict[Hashable, int] = {}
        namesakes: dict[Hashable, dict[Hashable, int]] = {}
        tied: dict[Hashable, tuple[int, Hashable]] = {}
        for rank, tensor, values in _held(run):
            kind = _kind(rank, tensor)
            key: Hashable = tensor.id, kind[1], 0
            if by_value is None or kind in by_value:
                seen = namesakes.setdefault((tensor.id, tensor.shard, kind[1]), {})
                key = tensor.id, kind[1], seen.setdefault(values, len(seen))
                if not tensor.shard and values[2] != tensor.summary[0]:  # As an embedding on a first and last stage.
                    holder, first = tied.setdefault(values, (rank.number, key))
                    key = key if holder == rank.number else first
            if key not in places:
                places[key] = len(self.tensors)
                self._add(tensor, kind)
            self.numbers[rank.number][tensor.number] = places[key]

    def _add(self, tensor: TensorSpec, kind: Kind) -> None:
        taken = tensor is not next(iter(self.run.layout.parts[tensor.id].values()))
        self.ids.append(tensor.id._replace(namesakes=-len(self.tensors)) if taken else tensor.id)
        self.tensors.append(tensor)
        self.kinds.append(kind)

    @property
    def split(self) -> bool:
        """Whether its ranks train other tensors, as in a pipeline."""
        trained = (frozenset(self.numbers[n][each] for each in rank.trained) for n, rank in self.run.ranks.items())
        return len(set(trained)) > 1

    def shared_names(self) -> set[ParamId]:
        """Those that stand for several tensors."""
        return {tensor.id for tensor, own in zip(self.tensors, self.ids, strict=True) if tensor.id != own}


def _told_apart(runs: list[Run]) -> list[set[Kind]]:
    """Ranks that hold other values under one name are at fault, unless the other run has a tensor for each."""
    counts = [{True: Counter(WholeModel(run).kinds), False: Counter(WholeModel(run, set()).kinds)} for run in runs]
    chosen: list[set[Kind]] = [set(), set()]
    for kind in counts[0][True] | counts[1][True]:
        # Each rank of DDP has buffers of its own.
        ways = product((True, False) if kind[0] else (False, True), repeat=2)
        way = next((way for way in ways if counts[0][way[0]][kind] == counts[1][way[1]][kind]), (False, False))
        for side in (0, 1):
            chosen[side].update([kind] if way[side] else [])
    return chosen


class Counterparts:
    def __init__(self, a: Trace, b: Trace) -> None:
        runs = [Run(trace).read_to_the_end() for trace in (a, b)]
        self.sides = mine, theirs = list(map(WholeModel, runs, _told_apart(runs)))
        self.tensors = match_tensors(mine.tensors, theirs.tensors)
        """A tensor's place in the second, by that in the first."""
        self.split = mine.split or theirs.split
        layouts = {n: mine.tensors[n].layout + theirs.tensors[other].layout for n, other in self.tensors.items()}
        self.halves = {number for number, both in layouts.items() if "float16" in both}
        """The first run's places of the tensors that either keeps in half precision."""

    def between(self, a: int, b: int) -> dict[int, int]:
        """For a rank of each run: the second one's own number of each tensor that both hold, by the first one's."""
        theirs = {place: number for number, place in self.sides[1].numbers[b].items()}
        places = ((number, self.tensors.get(place)) for number, place in self.sides[0].numbers[a].items())
        return {number: theirs[place] for number, place in places if place in theirs}

    def unpaired(self, side: int, rank: int) -> list[int]:
        paired = set(self.tensors.values() if side else self.tensors)
        return [number for number, place in self.sides[side].numbers[rank].items() if place not in paired]

    def _of_other_shapes(self) -> Iterator[tuple[int, int]]:
        a, b = self.sides
        yield from ((n, other) for n, other in self.tensors.items() if a.kinds[n][1] != b.kinds[other][1])
        paired = set(self.tensors), set(self.tensors.values())
        left = ([n for n, kind in enumerate(x.kinds) if kind[0] and n not in paired[s]] for s, x in enumerate((a, b)))
        yield from zip(*left, strict=False)

    def slices(self, side: int, interleaved: bool) -> Slices:
        """Where plain tensors on that side's ranks make up one of the other's, as experts that are cut by hand do.

        The ranks are taken to hold them in order: one after another, or else `interleaved`.
        """
        model, found = self.sides[side], Slices()
        holders: dict[int, dict[Hashable, list[tuple[int, TensorSpec]]]] = {}
        for rank, tensor, values in _held(model.run):
            place = model.numbers[rank.number][tensor.number]
            holders.setdefault(place, {}).setdefault(values, []).append((rank.number, tensor))
        for places in self._of_other_shapes():
            whole, parts = shape(self.sides[1 - side].tensors[places[1 - side]].layout), holders[places[side]].values()
            own = shape(model.tensors[places[side]].layout)
            dims = [dim for dim, sizes in enumerate(zip(own, whole, strict=False)) if sizes[0] != sizes[1]]
            if len(own) != len(whole) or len(dims) != 1 or own[dims[0]] * len(parts) != whole[dims[0]]:
                continue
            size, ends = whole[dims[0]], accumulate([own[dims[0]]] * len(parts))
            for index, (replicas, end) in enumerate(zip(parts, ends, strict=True)):
                apart = [(start, start + 1) for start in range(index, size, len(parts))]
                for number, tensor in replicas:
                    spans = apart if interleaved else [(end - own[dims[0]], end)]
                    found.setdefault(str(number), {})[str(tensor.number)] = dims[0], size, spans
        return found
