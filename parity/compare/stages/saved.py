"""The tensors that the runs save."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from parity.compare.comparators import Scoring
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, Row, found
from parity.compare.matching import Matches, match_saved, shape
from parity.compare.sketches import relative
from parity.console import some
from parity.trace.balance import elements, median_element
from parity.trace.schema import Saved, SavedTensor

_MAX_FILES = 256
"""So many of each run's latest files are remembered, for the other to be held against at exit."""


@dataclass(eq=False)
class _File:
    saved: Saved
    rank: int
    compared: bool = False


@dataclass
class _Files:
    latest: tuple[dict[str, _File], dict[str, _File]] = field(default_factory=lambda: ({}, {}))
    """What each run would leave behind, by path."""
    forgotten: list[int] = field(default_factory=lambda: [0, 0])
    removed: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))

    def add(self, side: int, file: _File) -> None:
        latest = self.latest[side]
        latest.pop(file.saved.file, None)
        if file.saved.gone:
            self.removed[side].add(file.saved.file)
            return
        latest[file.saved.file] = file
        if len(latest) > _MAX_FILES and not latest.pop(next(iter(latest))).compared:
            self.forgotten[side] += 1


def _name(file: _File) -> str:
    return PurePosixPath(file.saved.file).name


def _kind(tensor: SavedTensor) -> str:
    """An optimizer's slot, such as exp_avg, or else nothing: the weights."""
    return tensor.name.rpartition("*.")[2] if "*." in tensor.name else ""


def _a_multiple(x: SavedTensor, y: SavedTensor) -> bool:
    """As a negated, scaled or cleared tensor is, and one that has wandered is not."""
    dot = sum(p * q for p, q in zip(x.sketch[1:], y.sketch[1:], strict=True))
    return abs(dot) >= (1 - 1e-6) * math.hypot(*x.sketch[1:]) * math.hypot(*y.sketch[1:])


def _beyond_tolerance(differing: Matches, file: str, context: Context) -> Matches:
    """A tensor that follows a gradient of mere rounding error wanders, and is judged against those of its kind."""
    kinds = {_kind(x) for x, _ in differing}
    floors = {
        kind: median_element((x.sketch[0], elements(x.layout)) for x, _ in differing if _kind(x) == kind)
        for kind in kinds
    }

    def close(x: SavedTensor, y: SavedTensor) -> bool:
        if x.layout != y.layout or "float" not in x.layout:
            return False
        if context.close(x.sketch, y.sketch, elements(x.layout)):
            return True
        if _a_multiple(x, y) or not context.close(x.sketch, y.sketch, elements(x.layout), floors[_kind(x)]):
            return False
        context.leave(
            f"saved tensors that are too small for the tolerance, such as {x.name} in {file}", "small tensors"
        )
        return True

    return [(x, y) for x, y in differing if not close(x, y)]


def _beyond_allowances(differing: Matches, context: Context) -> Matches:
    """The tape puts the weights and gradients back, so an allowed difference does not reach what comes of those alone.

    It may reach anything else in a file, such as a best score.
    """
    shapes = {each.layout.partition("[")[2] for rank in context.runs[0].ranks.values() for each in rank.tensors}
    other_slots = not context.spreading.isdisjoint(("optimizer", "optimizer-state"))
    kept = [
        (x, y)
        for x, y in ([] if context.edited_apart else differing)
        if x.layout.partition("[")[2] in shapes - {"]"} and not (other_slots and _kind(x))
    ]
    if len(kept) < len(differing):
        context.unjudged["saved files"] = None
    return kept


def _beyond_layouts(differing: Matches, mine: Saved, context: Context) -> Matches:
    """Counters, random states and running losses follow a layout, and so do shards' shapes and a pipeline's names."""
    split = any(run.layout.model_parallel or run.layout.sharded for run in context.runs)
    shapes = {each.layout.partition("[")[2] for rank in context.runs[0].ranks.values() for each in rank.tensors}
    random = context.plan and context.plan.random_evaluation

    def judged(x: SavedTensor, y: SavedTensor) -> bool:
        near = (
            each.layout == y.layout and context.close(each.sketch, y.sketch, elements(y.layout))
            for each in mine.tensors
        )
        if "float" not in x.layout or (split and (x.layout != y.layout or any(near))):
            return False
        of_a_model = x.layout.partition("[")[2] in shapes
        return (of_a_model and elements(x.layout) > 1) or (not random and (of_a_model or "," in x.layout))

    kept = [(x, y) for x, y in differing if judged(x, y)]
    if left := [y.name for x, y in differing if (x, y) not in kept]:
        context.leave(f"saved values that differ and may follow the layout, such as {left[0]} in {mine.file}", "layout")
    return kept


def _compare(mine: _File, theirs: _File, context: Context) -> Evidence | None:
    a, b = mine.saved, theirs.saved
    mine.compared = theirs.compared = True
    matches, *alone = match_saved(a.tensors, b.tensors)
    context.outcome.covered.files.update([a.file] if matches else [])
    for side, saved, tensors in zip(context.sides, (a, b), alone, strict=True):
        if tensors:
            what = f"the tensors that only {side} saves in {saved.file}, such as {tensors[0].name}"
            context.leave(what, topic=f"only {side} saves {tensors[0].name}", one_sided=True)
    if renamed := next(((x.name, y.name) for x, y in matches if x.name != y.name), None):
        context.leave(f"the names in {a.file}, such as {renamed[0]} against {renamed[1]}", topic="saved names")
    if others := [key for key in a.others | b.others if a.others.get(key) != b.others.get(key)]:
        context.leave(f"what differs in {a.file} and is no tensor: {some(others)}", topic="saved values")
    if a.unread or b.unread:
        context.leave(f"the sharded or wrapped tensors in {a.file}", topic="unread tensors")
    differing = _beyond_tolerance([(x, y) for x, y in matches if x.digest != y.digest], a.file, context)
    differing = _beyond_allowances(differing, context) if context.spreading else differing
    differing = _beyond_layouts(differing, a, context) if isinstance(context.comparator, Scoring) else differing
    if not differing:
        return None
    differing.sort(key=lambda both: -relative(both[0].sketch, both[1].sketch))
    x, y = differing[0]
    rows: list[Row] = [[f"norm of {p.name}", p.sketch[0], q.sketch[0]] for p, q in differing[:3]]
    places = zip(context.sides, (a.where, b.where), strict=True)
    return found(
        "saved-weights",
        "values",
        files=(a.file, b.file),
        updates=(a.update, b.update),
        tensor=x.name,
        count=len(differing),
        of=len(matches),
        layouts=(x.layout, y.layout),
        subject=f"{b.file}: {y.name}",
        rows=rows,
        focus=Focus.SAVED,
        distance=relative(x.sketch, y.sketch) if x.layout == y.layout else None,
        where=[f"{side} saves it at {line}" for side, line in places if line],
        rank=theirs.rank,
    )


def _resemblance(a: _File, b: _File) -> tuple[int, int]:
    """How many values two files share, and then how many shapes. One must hold most of the other's shapes."""
    mine, theirs = (Counter(map(shape, file.saved.tensors)) for file in (a, b))
    shapes = (mine & theirs).total()
    if 2 * shapes <= min(mine.total(), theirs.total()):
        return 0, 0
    return len({t.digest for t in a.saved.tensors} & {t.digest for t in b.saved.tensors}), shapes


def _pair_by(key: Callable[[_File], Hashable], mine: list[_File], theirs: list[_File]) -> list[tuple[_File, _File]]:
    pairs = []
    for file in list(mine):
        if other := next((other for other in theirs if key(other) == key(file)), None):
            pairs.append((file, other))
            mine.remove(file)
            theirs.remove(other)
    return pairs


def _first_difference(pairs: list[tuple[_File, _File]], context: Context) -> Evidence | None:
    differences = filter(None, (_compare(*both, context) for both in pairs))
    return next((each for each in differences if not context.excuses(each)), None)


def at_the_same_update(context: Context) -> Evidence | None:
    """Files are paired by path, then by name, and then by what they hold."""
    if not any(rank.saves for run in context.runs for rank in run.ranks.values()):
        return None
    files = context.memory(_Files)
    mine, theirs = ([_File(s, n) for n, rank in run.ranks.items() for s in rank.saves] for run in context.runs)
    for side, written in enumerate((mine, theirs)):
        for file in written:
            files.add(side, file)
        written[:] = [file for file in written if not file.saved.gone]
    pairs = _pair_by(lambda file: (file.saved.file, file.rank), mine, theirs)
    pairs += _pair_by(lambda file: (_name(file), file.rank), mine, theirs)
    pairs += _pair_by(_name, mine, theirs)
    scored = [(_resemblance(a, b), a, b) for a in mine[:64] for b in theirs[:64] if a.rank == b.rank]
    for (_, shapes), a, b in sorted(scored, key=lambda entry: entry[0], reverse=True):
        if shapes and a in mine and b in theirs:
            pairs.append((a, b))
            mine.remove(a)
            theirs.remove(b)
    return _first_difference(pairs, context)


def left_behind(context: Context) -> Evidence | None:
    """A file of one name that the runs last wrote at other updates, as when they disagree on the best checkpoint."""
    files = context.memory(_Files)
    for latest, removed, run in zip(files.latest, files.removed, context.runs, strict=True):
        for saved in () if context.resume_point else reversed(run.early_saves):
            if context.plan and saved.file not in latest:  # A replayed run is given nothing until then.
                context.leave(f"files saved before the first update, such as {saved.file}", topic="early saves")
            elif saved.file not in removed:
                latest.setdefault(saved.file, _File(saved, 0))
    earlier = context.resume_point.saves.values() if context.resume_point else ()
    for saved in earlier:  # Such as a best model that was never bettered.
        if saved.file in files.latest[1] and saved.file not in files.removed[0]:
            files.latest[0].setdefault(saved.file, _File(saved, 0))
    mine, theirs = (list(latest.values()) for latest in files.latest)
    counts = [Counter(map(_name, side)) for side in (mine, theirs)]
    pairs = _pair_by(lambda file: file.saved.file, mine, theirs)
    unique = [
        [file for file in side if counts[0][_name(file)] == counts[1][_name(file)] == 1] for side in (mine, theirs)
    ]
    pairs += _pair_by(_name, *unique)
    if not any(run.stopped for run in context.runs):
        pairs = [(a, b) for a, b in pairs if not (a.compared and b.compared and a.saved.update == b.saved.update)]
        if seen := _first_difference(pairs, context):
            return seen.but(after_training=True)
    for side, latest, forgotten in zip(context.sides, files.latest, files.forgotten, strict=True):
        if alone := [name for name, file in latest.items() if not file.compared]:
            context.leave(f"{some(alone, forgotten)}, which only {side} saves", one_sided=True)
    for side, latest, removed, others in zip(
        context.sides, files.latest, files.removed[::-1], files.latest[::-1], strict=True
    ):
        if kept := sorted((latest.keys() & removed) - others.keys()):
            context.leave(f"{some(kept)}, which only {side} keeps", one_sided=True)
    return None
