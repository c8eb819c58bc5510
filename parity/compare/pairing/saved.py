"""Which tensor of one saved file is which of another, when a framework has wrapped or renamed them."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from parity.compare.closeness import gap
from parity.trace.schema import SavedTensor

Tensors = dict[int, SavedTensor]
Matches = list[tuple[SavedTensor, SavedTensor]]
_MAX_CANDIDATES = 256


def shape(tensor: SavedTensor) -> str:
    return tensor.layout.partition("[")[2]


def _take(key: Callable[[SavedTensor], Hashable], a: Tensors, b: Tensors) -> Matches:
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


def _by_name(inner: Tensors, outer: Tensors) -> Matches | None:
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


def _by_section(a: Tensors, b: Tensors) -> Matches:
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
        matches += _take(lambda t, parts=parts: (tuple(t.name.split(".")[-parts:]), shape(t)), a, b)  # type: ignore[misc]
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
