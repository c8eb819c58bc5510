"""The state of the random streams that a forward pass draws from."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from parity.compare.evidence import Evidence, Focus, Row, Who, in_micro_batch
from parity.compare.pairing.micro import MicroPair, other_states
from parity.compare.runs import Run
from parity.trace.schema import End, FirstDraw

Reason = Literal["unwatched", "other seed", "seeded again", "extra draw"]


class OtherState(Evidence):
    """Its subject is the stream."""

    cause = "rng"
    micro: int | None
    reason: Reason
    after_evaluation: bool = False

    def sentence(self, a: Who, b: Who) -> str:
        why = {
            "unwatched": "It was seeded otherwise or not at all, or one side has drawn more from it.",
            "other seed": "This rank was seeded otherwise, or not at all.",
            "seeded again": f"Only {self.side} has seeded again since the last update.",
            "extra draw": "The seeds agree, so one side has drawn more from it since.",
        }[self.reason]
        if self.after_evaluation:
            why += " An evaluation ran just before."
        which = in_micro_batch(self.micro)
        return f"Both runs draw random numbers{which}, but {self.subject}'s stream is in another state. {why}"


@dataclass(frozen=True)
class RepeatedNoise:
    first: FirstDraw
    times: int
    ranks: int


class WorkersRepeat(Evidence):
    cause = "rng"
    noise: RepeatedNoise

    def sentence(self, a: Who, b: Who) -> str:
        return f"Only in {self.side} does the augmentation come round again. {repeats(self.noise)}"


def repeats(noise: RepeatedNoise) -> str:
    first = noise.first
    loader = f"the loader at {first.where}" if first.where else "the training loader"
    if noise.ranks > 1:
        return f"On {noise.ranks} ranks, {loader} drew the same numbers from {first.generator}, for other examples."
    who = f"workers of {loader}, counted over its epochs," if first.worker else f"epochs of {loader}"
    return f"{noise.times} {who} drew the same numbers from {first.generator}."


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


def random_state(micro: MicroPair) -> Evidence | None:
    if not (micro.suspect and micro.both_called):
        return None
    a, b = micro.pair.sides
    mine, theirs = micro.a.rng, micro.b.rng
    # Draws between the fetch and the forward pass count only if they can have reached the inputs.
    if micro.inputs_differ_first and other_states(micro.a.drawn, micro.b.drawn):
        mine, theirs = micro.a.drawn, micro.b.drawn
    stream = next(iter(other_states(mine, theirs)), None)
    if stream is None:
        return None
    rows: list[Row] = [[f"{stream} random state", mine[stream], theirs[stream]]]
    if stream in ("numpy", "python"):  # Only torch's seeding is watched.
        return OtherState(micro.number, "unwatched", subject=stream, rows=rows)
    seeds = [side.seeds[-1].seed if side.seeds else "none" for side in (a, b)]
    reseeded = [side for side in (a, b) if side.update.seeds]
    where = a.seeded_at() + b.seeded_at()
    if seeds[0] != seeds[1] or "none" in seeds:
        rows.append(["last seed", *seeds])
        return OtherState(micro.number, "other seed", side=b.who, subject=stream, rows=rows, where=where)
    if len(reseeded) == 1:
        return OtherState(micro.number, "seeded again", side=reseeded[0].who, subject=stream, rows=rows, where=where)
    evaluated = bool(a.evaluation or b.evaluation)
    return OtherState(micro.number, "extra draw", evaluated, subject=stream, rows=rows, where=where, focus=Focus.DRAWS)
