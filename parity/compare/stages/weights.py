"""The weights outside any step: which the runs have and train, what they start from, and what else changes them."""

from functools import partial

from parity.compare.context import Context, ResumePoint
from parity.compare.evidence import Evidence, Focus, Row, explained_by, found
from parity.compare.pairs import GlobalUpdate, MicroPair, Pair, worst
from parity.compare.runs import Rank, Run
from parity.compare.sketches import Gap, Sketch, relative
from parity.trace.balance import elements
from parity.trace.format import hexed, unspan


def unpaired(pair: Pair) -> tuple[Rank, Rank, int] | None:
    """A tensor that has no counterpart and got a gradient, after its own side and the other."""
    for side, other in (pair.sides, pair.sides[::-1]):
        detail, alone = side.update.gradients.detail, set(pair.unpaired(side))
        for number in unspan(detail.tensors) if detail else side.optimizer.group_of:
            if number in alone:
                return side, other, number
    return None


def _untied(pair: Pair, rows: list[Row]) -> Evidence | None:
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        if bool(mine.ties) == bool(theirs.ties):
            continue
        tied, (ties, keeps) = mine if mine.ties else theirs, pair.ordered(bool(mine.ties))
        counts = [sum(tensor.layout == mine.layout for tensor in side.tensors) for side in (ties, keeps)]
        if counts[0] < counts[1]:  # Or the second name is only an alias of the module.
            names = [tied.name, *tied.ties]
            return found("initial-weights", "untied", ties=ties.who, other=keeps.who, names=names, rows=rows)
    return None


def _unregistered(pair: Pair, seen: Evidence) -> Evidence | None:
    """A matrix that only one side has, and that the loss depends on. A vector, or zeros, may start as an identity."""
    if seen.pattern != "extra-tensor" or pair.context.format_1 or pair.context.plan or not pair.same_losses:
        return None
    side, other = pair.ordered(seen.facts["has"] == pair.a.who)
    gradients = side.update.gradients.detail.summaries() if side.update.gradients.detail else {}
    for number in pair.unpaired(side):
        tensor = side.tensors[number]
        if number in gradients and gradients[number][1][0] and "," in tensor.layout and tensor.sketch[0]:
            seen = seen.but(side=other.who, subject=side.name(number), alternatives=[seen.cause])
            return seen.but(cause="trainable", pattern="unregistered")
    return None


@explained_by(_unregistered)
def architecture(pair: Pair) -> Evidence | None:
    """A parameter that only one side has. One that gets no gradient and changes nothing is no fault."""
    if pair.same_gradients:
        return None
    rows: list[Row] = [["parameters", *(sum(t.kind == "parameter" for t in rank.tensors) for rank in pair.sides)]]
    if (untied := _untied(pair, rows)) or not (extra := unpaired(pair)):
        return untied
    side, other, number = extra
    seen = found("initial-weights", "extra-tensor", has=side.who, lacks=other.who, rows=rows)
    return seen.but(layout=side.tensors[number].layout, subject=side.name(number))


def not_another_draw(pair: Pair) -> Evidence | None:
    seen = found("initial-weights", "distribution", count=1, of=len(pair.b.tensors))
    rows: list[Row] = [[pair.b.name(number), mine, theirs] for number, mine, theirs in pair.b.update.unlike]
    rows = [row for row in rows if not pair.context.excuses(seen.but(subject=row[0], given=True))]
    return seen.but(count=len(rows), subject=rows[0][0], rows=rows[:3]) if rows else None


def other_layout(name: str, *layouts: str) -> Evidence:
    return found("initial-weights", "setting", what=name, subject=name, rows=[["dtype and shape", *layouts]])


def starting_values(pair: Pair) -> Evidence | None:
    return other_start(pair, pair.a.updates - 1) if pair.a.update.tensors or pair.b.update.tensors else None


def other_start(pair: Pair, seen: int) -> Evidence | None:
    """Among the tensors that both sides first showed after `seen` updates: a later sight may be of a changed one."""
    a, b = pair.sides
    differing = []
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        if mine.start == theirs.start or "cache" in (mine.kind, theirs.kind) or not mine.seen == theirs.seen == seen:
            continue
        if mine.layout != theirs.layout:
            return other_layout(a.name(number), mine.layout, theirs.layout)
        if not pair.context.close(mine.sketch, theirs.sketch, elements(mine.layout)):
            differing.append((mine, theirs))
    if not differing:
        return None
    mine, theirs = differing[0]
    rows = [[f"norm of {a.name(x.number)}", x.sketch[0], y.sketch[0]] for x, y in differing[:3]]
    start = found("initial-weights", "values", side=b.who, subject=a.name(mine.number), rows=rows)
    loads = [(side, load) for side in pair.sides if side.current for load in side.update.detail.missed_loads[:1]]
    if len(loads) == 1 and not (mine if loads[0][0] is a else theirs).loaded:
        return start.but(pattern="missed-load", load=loads[0][1], side=loads[0][0].who, rows=rows[:1])
    built = [side for side, tensor in ((a, mine), (b, theirs)) if not tensor.loaded]
    return start.but(
        count=len(differing),
        of=len(pair.tensors),
        gap=relative(mine.sketch, theirs.sketch),
        unloaded=[side.who for side in built if mine.loaded or theirs.loaded],
        unseeded=[side.who for side in built if not side.seeds],
        both_load=not built,
        same_seed=bool(a.seeds and b.seeds) and a.seeds[0].seed == b.seeds[0].seed,
        focus=Focus.WEIGHTS if (a.seeds and b.seeds) or len(built) < 2 else None,
        distance=pair.context.by_the_setup(max(relative(x.sketch, y.sketch) for x, y in differing)),
        where=a.seeded_at() + b.seeded_at(),
    )


def _not_restored(pair: Pair, point: ResumePoint) -> list[tuple[int, list[float]]]:
    """Each with the whole run's sketch."""
    a, b = pair.sides
    values, leader = point.values.get(a.number, {}), next(iter(point.values.values()), {})
    saved = {tensor.digest for each in a.saves for tensor in each.tensors}
    averaged = {a.tensors[number].model for number in point.moving if number < len(a.tensors)}
    averaged -= {a.tensors[number].model for number in a.trained}
    shares_buffers = "own buffers" not in str(a.start.setup.get("DDP", "own buffers"))
    lost = []
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        if mine.kind == "cache" or number in point.moving or mine.model in averaged:
            continue
        digest, sketch = values.get(number) or mine.summary
        known, buffer = {hexed(digest)}, mine.kind == "buffer"
        if buffer and shares_buffers and number in leader:  # DDP sends rank 0's before each forward pass.
            known.add(hexed(leader[number][0]))
        if a.update.edited or (buffer and theirs.digest != mine.digest and a.evaluation):  # Changed since the step.
            known |= saved
        if theirs.digest not in known and not pair.context.close(sketch, theirs.sketch, elements(mine.layout)):
            lost.append((number, list(sketch)))
    return lost


def _no_resume_point(point: ResumePoint, b: Rank, names: list[str], gap: float | None = None) -> Evidence:
    seen = found("initial-weights", "no-resume-point", nearest=point.update, names=names, gap=gap, side=b.who)
    return seen.but(loads=any(tensor.loaded for tensor in b.tensors), update=point.update + 1)


def restored(pair: Pair) -> Evidence | None:
    (a, b), point = pair.sides, pair.context.resume_point
    if not point or a.updates != point.update + 1:
        return None
    lost = [(a.tensors[n], b.tensors[pair.tensors[n]], sketch) for n, sketch in _not_restored(pair, point)]
    names = [a.name(mine.number) for mine, _, _ in lost]
    rows = [[f"norm of {a.name(mine.number)}", sketch[0], theirs.sketch[0]] for mine, theirs, sketch in lost[:3]]
    if not point.exact:
        gap = relative(lost[0][2], lost[0][1].sketch) if lost else None
        return _no_resume_point(point, b, names, gap).but(subject=next(iter(names), None), rows=rows)
    if not lost:
        return None
    return not_restored(point.update, names, len(pair.tensors)).but(
        as_built=all(mine.digest == theirs.digest for mine, theirs, _ in lost),
        only_buffers=all(mine.kind == "buffer" for mine, _, _ in lost),
        side=b.who,
        rows=rows,
    )


def not_restored(after: int, names: list[str], of: int) -> Evidence:
    seen = found("initial-weights", "not-restored", after=after, names=names, of=of, subject=names[0])
    return seen.but(as_built=False, only_buffers=False, resumed=True)


def restored_on_another_layout(context: Context) -> Evidence | None:
    point, resumed = context.resume_point, Run(context.runs[1].trace, context.runs[1].label)
    if not point or point.exact or not (resumed.advance() and resumed.first):
        return None
    return _no_resume_point(point, resumed.first, ["its tensors"] if point.update else [])


def _follows_from_a_copy(known: Evidence) -> bool:
    return known.after_training or known.cause in ("forward", "loss", "evaluation", "weight-average", "saved-weights")


def restored_copies(pair: Pair) -> Evidence | None:
    point = pair.context.resume_point
    if not (pair.resumes and point and point.moving):
        return None
    lost = set(pair.a.update.detail.copy_digests()) - set(pair.b.update.detail.copy_digests())
    saved = {int(tensor.digest, 16) for file in point.saves.values() for tensor in file.tensors}
    seen = found("weight-average", "not-restored", count=len(lost), saved=bool(lost & saved), side=pair.b.who)
    seen = seen.but(focus=Focus.WEIGHTS)
    return seen.but(latent=True, displaces=_follows_from_a_copy) if lost else None


def replayed_copies(context: Context) -> Evidence | None:
    """Both runs had the same weights at every update, so whatever they derive from those must agree."""
    if not (row := context.failed_check("copies")):
        return None
    if context.edited_apart and context.spreading:
        context.unjudged["copies"] = None
        return None
    return found("weight-average", "copies", side=context.sides[1], subject=row[0], rows=[row], focus=Focus.WEIGHTS)


def trainable(pair: Pair) -> Evidence | None:
    a, b = pair.sides
    if pair.same_gradients:
        return None
    mine, theirs = a.optimizer.group_of, b.optimizer.group_of
    odd = [number for number, other in pair.tensors.items() if (number in mine) != (other in theirs)]
    if not odd:
        return None
    (trains, frozen), name = pair.ordered(odd[0] in mine), a.name(odd[0])
    if frozen.optimizer.of > trains.optimizer.of:
        row = ["optimizers", a.optimizer.of, b.optimizer.of]
        return found("optimizer", "more-optimizers", name=name, side=frozen.who, rows=[row], alternatives=["trainable"])
    seen = found("trainable", "frozen", trains=trains.who, more=len(odd) - 1, side=frozen.who, subject=name)
    where = frozen.at("builds its optimizer", frozen.optimizer.where)
    return seen.but(rows=[["tensors trained", len(mine), len(theirs)]], where=where)


def edits(micro: MicroPair) -> Evidence | None:
    (a, b), context = micro.pair.sides, micro.context
    if a.update.edited == b.update.edited or (context.resume_point and a.updates == context.resumed_after + 1):
        return None
    context.edited_apart = True
    both = bool(a.update.edited and b.update.edited)
    if not micro.forward_suspect or (both and context.inexact):
        return None
    side = None if both else a.who if a.update.edited else b.who
    return found("optimizer", "edited", when="Between updates", side=side, focus=Focus.WEIGHTS)


def edits_of_given_weights(whole: GlobalUpdate) -> Evidence | None:
    if not (gaps := whole.changes("before")):
        return None
    if whole.context.update == 1:
        whole.context.outcome.obstruct(
            f"{gaps[0].name} cannot be given: it is made or changed only once training has begun"
        )
        return None
    return found("optimizer", "edited", when="Before this step", **worst(gaps, "norm"), focus=Focus.WEIGHTS)


def _seen_late(pair: Pair) -> list[Gap]:
    """Tensors such as a running average, which first show after training has begun.

    One that has not changed since it was seen adds nothing to a joint digest.
    """
    assert pair.a.end and pair.b.end
    gaps, changed = [], pair.a.final_values().keys() - pair.a.unchanged()
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        at_exit = mine.seen == theirs.seen == pair.a.updates
        still = mine.seen != theirs.seen and pair.a.end.weights.detail and number not in changed
        if not (at_exit or (still and pair.a.end.weights.digest == pair.b.end.weights.digest)) or mine.kind == "cache":
            continue
        sketches = mine.sketch, theirs.sketch
        if mine.digest != theirs.digest and not pair.context.close(*sketches, elements(mine.layout)):
            gaps.append(Gap(pair.a.name(number), relative(*sketches), [sketch[0] for sketch in sketches]))
    return gaps


def at_exit(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    if not pair.context.update:
        return None
    if not (gaps := pair.gaps(pair.a.end.weights, pair.b.end.weights, weights=True) or _seen_late(pair)):
        return None
    return found(
        "optimizer", "edited", when="By the exit", **worst(gaps, "norm"), after_training=True, focus=Focus.WEIGHTS
    )


def copies_at_exit(pair: Pair) -> Evidence | None:
    """A moving average may reach no output before the run ends. A tape, or a resume point, has a check of its own."""
    context, (a, b) = pair.context, pair.sides
    assert a.end and b.end
    if context.plan or context.resume_point:
        return None
    if a.end.detail.lookalikes != b.end.detail.lookalikes:  # They may as well be a hand-written optimizer's state.
        context.leave("tensors of the weights' shapes that differ at exit, and may be a moving average")
    both: dict[int, tuple[dict[str, Sketch], dict[str, Sketch]]] = {}
    theirs = {other: number for number, other in pair.tensors.items()}
    for side, rank in enumerate(pair.sides):
        for number, key, each in rank.end.detail.copies if rank.end else ():
            both.setdefault(theirs.get(number, -1) if side else number, ({}, {}))[side][key] = each
    for number, (mine, others) in both.items():
        if len(mine) != len(others):
            context.leave("copies of the weights, such as a moving average, that only one run shows", one_sided=True)
            continue
        layout, name = a.tensors[number].layout, a.name(number)
        if context.inexact and "," not in layout:  # A bias may wander on gradients that are all rounding error.
            continue
        for sketch in (sketch for digest, sketch in mine.items() if digest not in others):
            nearest = min((each for key, each in others.items() if key not in mine), key=partial(relative, sketch))
            if not context.close(sketch, nearest, elements(layout)):
                row = [f"norm of the copy of {name}", sketch[0], nearest[0]]
                seen = found("weight-average", "copies", side=b.who, subject=name, rows=[row], after_training=True)
                return seen.but(distance=relative(sketch, nearest))
    return None
