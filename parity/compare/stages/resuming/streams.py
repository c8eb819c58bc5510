"""The random streams that a resumed run goes on with."""

from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.micro import MicroPair, other_states
from parity.compare.stages.resuming import at_the_join


class LostStream(Evidence):
    cause = "rng"
    streams: list[str]

    def sentence(self, a: Who, b: Who) -> str:
        return f"{b} draws from {' and '.join(self.streams)}'s stream, and has not restored its state."


class AnotherRanksStream(Evidence):
    cause = "rng"
    whose: int

    def sentence(self, a: Who, b: Who) -> str:
        return f"{b} gives this rank the random state that rank {self.whose} had."


class DrawnSince(Evidence):
    cause = "rng"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{b} restores torch's random state, but the runs draw differently from it before the next forward pass. "
            "Each iter() of a DataLoader draws once, and a resumed run starts its loader afresh."
        )


def streams(micro: MicroPair) -> Evidence | None:
    (a, b), (mine, theirs) = micro.pair.sides, micro.records
    if not (at_the_join(micro.pair) and (micro.number or 1) == 1 and micro.suspect):
        return None
    states = mine.rng | mine.drawn, theirs.rng | theirs.drawn
    if not (lost := other_states(*states) or other_states(mine.rng, theirs.rng)):
        return None
    rows: list[Row] = [[f"{name} random state", states[0][name], states[1][name]] for name in lost]
    for state, line in reversed(b.update.detail.states_set) if lost[0] == "torch" else ():
        where = b.at("restores it", line)
        if state in a.update.detail.states_taken:
            return DrawnSince(side=b.who, subject=lost[0], rows=rows, where=where)
        for rank in micro.context.runs[0].active:
            if state in rank.update.detail.states_taken:
                return AnotherRanksStream(rank.number, side=b.who, subject=lost[0], rows=rows, where=where)
    return LostStream(lost, side=b.who, subject=lost[0], rows=rows)
