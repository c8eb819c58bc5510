"""The conditions of a forward pass: train flags and precision."""

from parity.compare.evidence import Evidence, Row, Who, in_micro_batch
from parity.compare.pairing.micro import MicroPair
from parity.trace.schema import Micro, Modes


class InEvalMode(Evidence):
    cause = "train-mode"
    micro: int | None

    def sentence(self, a: Who, b: Who) -> str:
        what = f"{self.subject} and perhaps others" if self.subject else "modules"
        return f"{self.side} trains with {what} in eval mode{in_micro_batch(self.micro)}."


class OtherPrecision(Evidence):
    cause = "precision"

    def sentence(self, a: Who, b: Who) -> str:
        name, mine, theirs = self.rows[0]
        return f"The forward pass runs with {name} {mine} in {a}, and {theirs} in {b}."


def _off(modes: Modes) -> tuple[int, int, bool]:
    return modes.dropout_off, modes.norm_off, bool(modes.eval)


def train_mode(micro: MicroPair) -> Evidence | None:
    mine, theirs = micro.a.modes, micro.b.modes
    if _off(mine) == _off(theirs) or not micro.both_called:
        return None
    side, modes = (micro.pair.b, theirs) if _off(theirs) > _off(mine) else (micro.pair.a, mine)
    if not micro.forward_suspect:
        micro.context.note("modes", f"{side.who} trains with modules in eval mode, which changed no number.")
        return None
    # Without dropout or norm layers the flag matters only to functional dropout, which would show as random draws.
    if _off(mine)[:2] == _off(theirs)[:2] and bool(micro.a.rng) == bool(micro.b.rng):
        return None
    counts = {"dropout": (mine.dropout_off, theirs.dropout_off), "norm": (mine.norm_off, theirs.norm_off)}
    rows: list[Row] = [[f"{kind} layers in eval mode", *both] for kind, both in counts.items() if any(both)]
    name = modes.eval if isinstance(modes.eval, str) else None
    return InEvalMode(micro.number, side=side.who, subject=name, rows=rows)


def precision(micro: MicroPair) -> Evidence | None:
    if not micro.forward_suspect:
        return None
    setups = [side.start.setup for side in micro.pair.sides]
    rows: list[Row] = [["autocast", *(record.autocast or "off" for record in micro.records)]]
    if any(setup.get("gpu") for setup in setups):
        names = ["TF32"] if all("TF32" in setup for setup in setups) else ["matmul precision"]
        rows += [[name, *(setup.get(name) for setup in setups)] for name in names]
    rows = [row for row in rows if row[1] != row[2]]
    return OtherPrecision(side=micro.pair.b.who, subject=rows[0][0], rows=rows) if rows else None


def other_bits(a: Micro, b: Micro) -> bool:
    return bool(a.modes.eval) != bool(b.modes.eval) or a.autocast != b.autocast
