"""Which tensor of one run, or of one saved file, is which of the other, whatever a framework has renamed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import takewhile

from parity.compare.sketches import gap
from parity.trace.schema import SavedTensor, Tensor

Tensors = dict[int, Tensor]
SavedTensors = dict[int, SavedTensor]
Matches = list[tuple[SavedTensor, SavedTensor]]
_MAX_CANDIDATES = 256


def shape(tensor: Tensor | SavedTensor) -> str:
    return tensor.layout.partition("[")[2]


def _ending(tensor: Tensor | SavedTensor, parts: int, beside: Callable[..., str]) -> Hashable:
    """The last parts of its name."""
    return tuple(tensor.name.split(".")[-parts:]) if parts else (), beside(tensor)


def _without_prefix(tensors: Tensors) -> dict[str, int]:
    parts = {number: tensor.name.split(".") for number, tensor in tensors.items()}
    levels = zip(*(name[:-1] for name in parts.values()), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {".".join(name[shared:]): number for number, name in parts.items()}


def _pair_by(
    key: Callable[[Tensor], Hashable], a: Tensors, b: Tensors, unique: bool = False, even: bool = False
) -> dict[int, int]:
    """Pair tensors that have the same key, in order, and take them out of `a` and `b`.

    With `even`, only where both sides have as many of a key: else the order would be a guess, as for a fused weight.
    """
    buckets, counts = defaultdict(list), Counter(map(key, a.values()))
    for number, tensor in b.items():
        buckets[key(tensor)].append(number)
    for odd in [each for each, numbers in buckets.items() if even and len(numbers) != counts[each]]:
        del buckets[odd]
    pairs = {}
    for number, tensor in list(a.items()):
        candidates = buckets[key(tensor)]
        if candidates and not (unique and len(candidates) + counts[key(tensor)] > 2):
            pairs[number] = candidates.pop(0)
            del a[number], b[pairs[number]]
    return pairs


def _match_kind(a: Tensors, b: Tensors) -> dict[int, int]:
    names_a, names_b = _without_prefix(a), _without_prefix(b)
    if names_a.keys() == names_b.keys() and len(names_a) == len(a) == len(b):
        return {number: names_b[name] for name, number in names_a.items()}
    pairs = _pair_by(lambda tensor: tensor.start, a, b, unique=True)
    if [tensor.layout for tensor in a.values()] == [tensor.layout for tensor in b.values()]:
        return pairs | dict(zip(a, b, strict=True))
    depth = max((tensor.name.count(".") + 1 for tensor in (*a.values(), *b.values())), default=0)
    for parts in range(depth, -1, -1):
        pairs |= _pair_by(partial(_ending, parts=parts, beside=lambda tensor: tensor.layout), a, b, even=parts < 2)
    for parts in range(depth, 1, -1):  # The same name with another shape or dtype.
        pairs |= _pair_by(partial(_ending, parts=parts, beside=lambda tensor: ""), a, b, unique=True)
    return pairs


def match_tensors(a: Sequence[Tensor], b: Sequence[Tensor]) -> dict[int, int]:
    """For each tensor number of `a` that has a counterpart, its number in `b`."""
    pairs: dict[int, int] = {}
    for parameters in (True, False):
        sides = ({n: t for n, t in enumerate(side) if (t.kind == "parameter") == parameters} for side in (a, b))
        pairs |= _match_kind(*sides)
    return dict(sorted(pairs.items()))


def _same_name(a: Tensor, b: Tensor) -> bool:
    return f".{a.name}".endswith(f".{b.name}") or f".{b.name}".endswith(f".{a.name}")


class Matching:
    def __init__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> None:
        self.numbers = match_tensors(a, b)
        self.same_numbers = all(mine == theirs for mine, theirs in self.numbers.items())
        names_a, names_b = ({n: name for name, n in _without_prefix(dict(enumerate(side))).items()} for side in (a, b))
        named = {
            mine
            for mine, theirs in self.numbers.items()
            if _same_name(a[mine], b[theirs]) or names_a.get(mine, 0) == names_b.get(theirs, 1)
        }
        counts = Counter(tensor.digest for tensor in a)
        alike = {number for number in self.numbers if counts[a[number].digest] > 1}
        self.twins = alike & named if named >= self.numbers.keys() - alike else set()
        """Tensors of `a` that start like another, and that their names tell apart, as names fit all the rest."""


def _take(key: Callable[[SavedTensor], Hashable], a: SavedTensors, b: SavedTensors) -> Matches:
    """Pair tensors that have the same key, each with the nearest, and take them out of `a` and `b`."""
    buckets = defaultdict(list)
    for place, tensor in b.items():
        buckets[key(tensor)].append(place)
    matches = []
    for place, tensor in list(a.items()):
        if candidates := buckets[key(tensor)]:
            nearest = min(candidates[:_MAX_CANDIDATES], key=lambda other: gap(tensor.sketch, b[other].sketch))
            candidates.remove(nearest)
            matches.append((a.pop(place), b.pop(nearest)))
    return matches


def _by_name(inner: SavedTensors, outer: SavedTensors) -> Matches | None:
    """If every name of `inner` ends exactly one of `outer`'s, the names decide, so that a swap shows."""
    endings = defaultdict(list)
    for place, tensor in outer.items():
        parts = tensor.name.split(".")
        for start in range(len(parts)):
            endings[".".join(parts[start:])].append(place)
    named = {place: tensor for place, tensor in inner.items() if "*" not in tensor.name}
    found = {}
    for place, tensor in named.items():
        exact = [other for other in endings[tensor.name] if outer[other].name == tensor.name]
        candidates = exact or endings[tensor.name]
        if len(candidates) != 1:
            return None
        found[place] = candidates[0]
    if not found or len(set(found.values())) < len(found):
        return None
    return [(inner.pop(place), outer.pop(other)) for place, other in found.items()]


def _by_section(a: SavedTensors, b: SavedTensors) -> Matches:
    """Names decide too under any top-level key, such as `model`, that holds the same ones in both files."""
    sections: list[dict[str, dict[str, int]]] = [defaultdict(dict), defaultdict(dict)]
    for found, tensors in zip(sections, (a, b), strict=True):
        for place, tensor in tensors.items():
            if "*" not in tensor.name and not (key := tensor.name.partition(".")[0]).isdigit():
                found[key][tensor.name] = place
    alike = [(mine, sections[1][key]) for key, mine in sections[0].items() if mine.keys() == sections[1][key].keys()]
    return [(a.pop(mine[name]), b.pop(theirs[name])) for mine, theirs in alike for name in mine]


def match_saved(
    mine: list[SavedTensor], theirs: list[SavedTensor]
) -> tuple[Matches, list[SavedTensor], list[SavedTensor]]:
    """The pairs, and each side's tensors that the other file does not hold. A second copy of a tied weight is held."""
    a, b = dict(enumerate(mine)), dict(enumerate(theirs))
    matches = _by_name(a, b) or [(x, y) for y, x in _by_name(b, a) or ()]
    matches += _by_section(a, b)
    matches += _take(lambda tensor: (tensor.name, tensor.digest), a, b)
    matches += _take(lambda tensor: tensor.digest, a, b)
    depth = max((tensor.name.count(".") + 1 for tensor in (*a.values(), *b.values())), default=0)
    for parts in range(depth, 0, -1):
        matches += _take(partial(_ending, parts=parts, beside=shape), a, b)
    matches += _take(lambda tensor: tensor.name, a, b)
    if not matches and sorted(map(shape, mine)) == sorted(map(shape, theirs)):  # A list against a dict, say.
        matches = _take(shape, a, b)
    # Many tensors start as all ones or all zeros, and only a matrix is ever tied.
    digests_a, digests_b = ({tensor.digest for tensor in side if "," in tensor.layout} for side in (mine, theirs))
    return (
        matches,
        [tensor for tensor in a.values() if tensor.digest not in digests_b],
        [tensor for tensor in b.values() if tensor.digest not in digests_a],
    )
