"""Where two backward passes part, given that the values agree: the same search, from the loss back."""

import math

from parity.compare.evidence import Evidence, Sides
from parity.compare.values.explaining import two_sided
from parity.compare.values.following import Path, agree, graphs, same_tokens, telling, unordered_gap
from parity.trace.values import Observed, Operator, Sums

_MOST_TRIED = 8


def _gradients(path: Path) -> dict[int, Sums]:
    given = ((n, path.values[n].gradient) for n in path.numbers)
    own = {n: sums[path.token.slot] for n, sums in given if sums}
    return {n: sums for n, sums in own.items() if telling(sums) or math.isnan(sums[0])}


def _partners(path: Path, other: Path, number: int) -> list[int]:
    return sorted(n for n, token in path.graph.partners(number, path.token) if token == other.token)


def _after(path: Path, numbers: set[int], stop: set[int]) -> list[int]:
    """What is made from those values, as far as the first that are in `stop`."""
    found, open_ends = [], set(numbers)
    for number in path.numbers:
        if open_ends.intersection(path.values[number].parents):
            found.append(number)
            open_ends.update({number} - stop)
    return found


def _cut(path: Path, number: int) -> list[int]:
    """For a value that gets no gradient: the last operator before it to drop one."""
    before = () if path.values[number].gradient else path.graph.behind([number])
    return sorted(n for n in before if path.values[n].cut)[-1:]


def _vouched(path: Path, agreed: set[int]) -> set[int]:
    """Those values, and all that their gradients came through. One part's says nothing of the rest of a `cat`."""
    sound = set(agreed)
    for number in path.numbers:
        value = path.values[number]
        parents = [parent in sound for parent in value.parents if path.values[parent].varies]
        if any(parents) and (all(parents) or not value.moves):
            sound.add(number)
    return sound


def _parting(a: Path, b: Path) -> tuple[int, list[list[int]], float | None] | None:
    """How far in, each side's values between the last gradient that agrees and the first that does not, and the gap."""
    paths, gradients, tolerance = (a, b), [_gradients(a), _gradients(b)], 10 * a.graph.tolerance
    common = [(x, y) for x in gradients[0] for y in _partners(a, b, x) if y in gradients[1]]
    if not common:
        return None
    # Ranks and micro-batches divide the loss differently.
    scale = gradients[0][common[-1][0]][0] / gradients[1][common[-1][1]][0]
    same = [(x, y) for x, m in gradients[0].items() for y, n in gradients[1].items() if agree(m, n, tolerance, scale)]
    agreed = [{pair[side] for pair in same} for side in (0, 1)]
    sound = [_vouched(path, own) for path, own in zip(paths, agreed, strict=True)]
    partings = []
    for side, (path, other) in enumerate((paths, paths[::-1])):
        for number in sorted(gradients[side].keys() - sound[side], reverse=True):
            if partners := _partners(path, other, number):
                x, y = (partners[0], _partners(other, path, partners[0])[0])[:: 1 if side else -1]
                both = x in gradients[0] and y in gradients[1] and telling(gradients[0][x]) and telling(gradients[1][y])
                gap = unordered_gap(gradients[0][x], [each * scale for each in gradients[1][y]]) if both else None
                regions = [
                    [*_cut(own, n), *_after(own, {n}, ok)] for own, n, ok in zip(paths, (x, y), sound, strict=True)
                ]
                partings.append((x, regions, gap))
                break
    return max(partings, key=lambda each: each[0], default=None)


def _shown(path: Path, numbers: list[int]) -> tuple[list[Operator], str | None]:
    """With whatever first that makes its own gradient."""
    values = [path.values[number] for number in numbers] or [path.values[path.end]]
    steps: list[Operator] = [*(each for each in values if not each.moves), *values]
    own = next((each for each in values if each.own_backward), None)
    torchs = bool(own and own.own_backward and own.own_backward[0].startswith("torch/"))
    if own and not torchs:
        return [Operator(name=f"{own.name}.backward", line=own.own_backward), own, *steps[:1]], "has its own backward"
    weights = (path.values[n] for each in values for n in each.parents if path.values[n].kind == "weight")
    if hook := next((each.hook for each in (*values, *weights) if each.hook), None):
        return [Operator(name="hook", line=hook), *steps[:1]], "puts a hook on the gradient"
    if own:  # Such as a checkpoint. The user's call of it says more than torch's code.
        return [Operator(name=own.name, line=own.caller or own.line), *steps[:2]], "has its own backward"
    if cut := next((each for each in values if each.cut), None):
        return [cut, *steps[:1]], "stops the gradient"
    return steps[:3], None


def _users(path: Path, names: set[str]) -> list[int]:
    """The operators that use one of those weights, and what an autograd function then makes of their result."""
    first = next((n for n in path.numbers if any(each.name in names for each in path.weights_of([n]))), None)
    if first is None:
        return []
    inside = {n for n in path.numbers if path.values[n].cut or not path.values[n].gradient}
    return [first, *_after(path, {first} & inside, set(path.numbers) - inside)]


def explain_backward(a: Observed, b: Observed, tolerance: float, sides: Sides, weights: set[str]) -> Evidence | None:
    """`weights` name those whose gradients differ, for a fault that reaches nothing else."""
    both = graphs(a, b, tolerance)
    pairs = same_tokens(*both)
    paths = [(Path(both[0], x, True), Path(both[1], y, True)) for x, y in pairs[:: 1 + len(pairs) // _MOST_TRIED]]
    partings = [(parting, pair) for pair in paths if (parting := _parting(*pair))]
    if partings:
        (_, regions, gap), pair = max(partings, key=lambda each: each[0][0] - each[1][0].numbers[0])
    elif paths and all(regions := [_users(path, weights) for path in paths[0]]):
        gap, pair = None, paths[0]
    else:
        return None
    shown, marks = zip(*map(_shown, pair, regions), strict=True)
    marked = [(who, mark) for who, mark in zip(sides, marks, strict=True) if mark and marks[0] != marks[1]]
    return two_sided("part-in-backward", list(shown), sides, gap=gap, marked=marked)
