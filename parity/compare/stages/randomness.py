"""The random streams that a forward pass draws from, and its dropout."""

from collections import defaultdict
from dataclasses import dataclass

from parity.compare.evidence import Evidence, Focus, Row, explained_by, found
from parity.compare.pairs import GlobalUpdate, MicroPair, other_states
from parity.compare.runs import Run
from parity.compare.stages.forward import in_eval_mode
from parity.console import plural
from parity.trace.schema import End, FirstDraw


@dataclass(frozen=True)
class RepeatedNoise:
    first: FirstDraw
    times: int
    ranks: int


def _repeated(ends: list[End]) -> RepeatedNoise | None:
    """A generator that is seeded for each example ends elsewhere for other examples, and so does not count."""
    alike: dict[object, dict[str, tuple[int, FirstDraw]]] = defaultdict(dict)
    for rank, end in enumerate(ends):
        for draw in end.detail.first_draws:
            alike[draw.where, draw.generator, draw.numbers].setdefault(draw.examples, (rank, draw))
    for batches in alike.values():
        if len(batches) > 1:
            ranks, draws = zip(*batches.values(), strict=True)
            return RepeatedNoise(draws[0], len(draws), len(set(ranks)))
    return None


def noise_of(run: Run, across_ranks: bool = False) -> RepeatedNoise | None:
    """Ask once the run has been read to its end."""
    groups = [[end] for end in run.ends] + [list(run.ends)] * across_ranks
    return next(filter(None, map(_repeated, groups)), None)


def _by_seeding(micro: MicroPair, seen: Evidence) -> Evidence | None:
    if seen.subject in ("numpy", "python"):  # Only torch's seeding is watched.
        return None
    a, b = micro.pair.sides
    seeds = [side.seeds[-1].seed if side.seeds else "none" for side in (a, b)]
    reseeded = [side for side in (a, b) if side.update.seeds]
    seen = seen.but(where=a.seeded_at() + b.seeded_at())
    if seeds[0] != seeds[1] or "none" in seeds:
        return seen.but(reason="other seed", side=b.who, rows=[*seen.rows, ["last seed", *seeds]])
    if len(reseeded) == 1:
        return seen.but(reason="seeded again", side=reseeded[0].who)
    return seen.but(reason="extra draw", after_evaluation=bool(a.evaluation or b.evaluation), focus=Focus.DRAWS)


@explained_by(_by_seeding)
def random_state(micro: MicroPair) -> Evidence | None:
    if not (micro.suspect and micro.both_called):
        return None
    mine, theirs = micro.a.rng, micro.b.rng
    # Draws between the fetch and the forward pass count only if they can have reached the inputs.
    if micro.inputs_differ_first and other_states(micro.a.drawn, micro.b.drawn):
        mine, theirs = micro.a.drawn, micro.b.drawn
    if (stream := next(iter(other_states(mine, theirs)), None)) is None:
        return None
    row = [f"{stream} random state", mine[stream], theirs[stream]]
    return found("rng", "state", micro=micro.number, reason="unwatched", subject=stream, rows=[row])


def _restored_otherwise(micro: MicroPair, seen: Evidence) -> Evidence | None:
    a, b = micro.pair.sides
    for state, line in reversed(b.update.detail.states_set) if seen.subject == "torch" else ():
        seen = seen.but(where=b.at("restores it", line))
        if state in a.update.detail.states_taken:
            return seen.but(pattern="drawn-since")
        for rank in micro.context.runs[0].active:
            if state in rank.update.detail.states_taken:
                return seen.but(pattern="another-ranks", whose=rank.number)
    return None


@explained_by(_restored_otherwise)
def restored(micro: MicroPair) -> Evidence | None:
    if not (micro.pair.resumes and micro.first and micro.suspect):
        return None
    mine, theirs = (record.rng | record.drawn for record in micro.records)
    if not (lost := other_states(mine, theirs) or other_states(micro.a.rng, micro.b.rng)):
        return None
    rows: list[Row] = [[f"{name} random state", mine[name], theirs[name]] for name in lost]
    sets = bool(micro.pair.b.update.detail.states_set)
    return found("rng", "not-restored", sets=sets, streams=lost, side=micro.pair.b.who, subject=lost[0], rows=rows)


def _rates(dropout: dict[str, int], counted: bool) -> str:
    rates = (f"{rate} in {plural(count, 'place')}" if counted else rate for rate, count in sorted(dropout.items()))
    return ", ".join(rates) or "none"


def _switched_off(whole: GlobalUpdate, seen: Evidence) -> Evidence | None:
    off = [next((m.modes for m in run.micro_batches() if m.modes.dropout_off), None) for run in whole.runs]
    modes = None if all(off) else off[0] or off[1]
    return in_eval_mode(modes, whole.context.sides[bool(off[1])]).but(rows=seen.rows) if modes else None


@explained_by(_switched_off)
def dropout(whole: GlobalUpdate) -> Evidence | None:
    a, b = whole.observed
    if a.dropout or b.dropout:
        whole.context.neutralise("rng", "dropout, switched off on both sides")
        whole.context.leave_replaced("where dropout is applied: its rates and their counts were compared")
    counted = a.calls == b.calls and all((*a.dropout.values(), *b.dropout.values()))
    if a.dropout == b.dropout or (a.dropout.keys() == b.dropout.keys() and not counted):
        return None
    row = ["dropout", _rates(a.dropout, counted), _rates(b.dropout, counted)]
    return found("dropout", "setting", what="The dropout", side=whole.b.who, rows=[row])
