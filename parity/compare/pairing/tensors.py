"""Which tensor of one run is which of the other, when names have other prefixes or nothing in common."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile

from parity.trace.schema import Tensor

Tensors = dict[int, Tensor]


def _without_prefix(tensors: Tensors) -> dict[str, int]:
    parts = {number: tensor.name.split(".") for number, tensor in tensors.items()}
    levels = zip(*(name[:-1] for name in parts.values()), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {".".join(name[shared:]): number for number, name in parts.items()}


def _pair_by(key: Callable[[Tensor], Hashable], a: Tensors, b: Tensors, unique: bool = False) -> dict[int, int]:
    """Pair tensors that have the same key, in order, and take them out of `a` and `b`."""
    buckets, counts = defaultdict(list), Counter(map(key, a.values()))
    for number, tensor in b.items():
        buckets[key(tensor)].append(number)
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

    def ending(tensor: Tensor, parts: int) -> tuple[str, ...]:
        return tuple(tensor.name.split(".")[-parts:]) if parts else ()

    for parts in range(depth, -1, -1):
        pairs |= _pair_by(lambda tensor, parts=parts: (ending(tensor, parts), tensor.layout), a, b)  # type: ignore[misc]
    for parts in range(depth, 1, -1):  # The same name with another shape or dtype.
        pairs |= _pair_by(lambda tensor, parts=parts: ending(tensor, parts), a, b, unique=True)  # type: ignore[misc]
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
