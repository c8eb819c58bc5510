"""The loss that is given to backward."""

import math

from msgspec import structs

from parity.compare.closeness import apart, relative
from parity.compare.evidence import Evidence, Focus, Row, Who, in_micro_batch
from parity.compare.pairing.micro import MicroPair


class ScaledLoss(Evidence):
    cause = "loss"
    micro: int | None
    ratio: int
    by_the_window: bool

    def sentence(self, a: Who, b: Who) -> str:
        text = f"The loss that {self.side} gives to backward is {self.ratio} times smaller{in_micro_batch(self.micro)}."
        return f"{text} That is the number of micro-batches in an update." if self.by_the_window else text


class ShortWindow(Evidence):
    cause = "accumulation"
    sizes: tuple[int, int]
    other: Who

    def sentence(self, a: Who, b: Who) -> str:
        short, full = self.sizes
        return (
            f"This window is short, as an epoch's last may be: {short} of {full} micro-batches. "
            f"{self.side} still divides the loss by {full}, and {self.other} by {short}."
        )


class OtherLossScale(Evidence):
    cause = "precision"

    def sentence(self, a: Who, b: Who) -> str:
        _, mine, theirs = self.rows[0]
        return f"A gradient scaler multiplies the loss by {mine:g} in {a}, and by {theirs:g} in {b}."


class OtherTargets(Evidence):
    cause = "data-content"
    micro: int | None

    def sentence(self, a: Who, b: Who) -> str:
        return f"The outputs agree, but the loss is taken against other targets{in_micro_batch(self.micro)}."


class OtherLoss(Evidence):
    cause = "loss"
    micro: int | None
    outputs_agree: bool

    def sentence(self, a: Who, b: Who) -> str:
        how = f"losses differ {apart(self.distance)}{in_micro_batch(self.micro)}"
        if self.outputs_agree:
            return f"The model's outputs agree, but the {how}."
        return (
            f"The {how}. "
            "That arises after the last layer with weights, or in a forward pass that could not be compared."
        )


def _whole_ratio(mine: float, theirs: float) -> int | None:
    small, large = sorted((abs(mine), abs(theirs)))
    ratio = large / small if small and math.isfinite(large) else 0
    return round(ratio) if 1.5 < ratio < 1e9 and math.isclose(ratio, round(ratio), rel_tol=1e-5) else None


def _short_window(micro: MicroPair, rows: list[Row]) -> Evidence | None:
    pair, values = micro.pair, (abs(micro.a.loss.value), abs(micro.b.loss.value))
    short, full = len(pair.a.update.micro), len(next(micro.context.runs[0].updates_of(pair.a.number)).micro)
    if short >= full or not math.isclose(min(values) * full, max(values) * short, rel_tol=1e-5):
        return None
    smaller, other = pair.ordered(values[0] < values[1])
    return ShortWindow((short, full), other.who, side=smaller.who, rows=rows)


def given_the_same_outputs(micro: MicroPair) -> bool:
    """Whether replay put the first run's outputs in place of the second's, so that the loss can be judged alone."""
    same_window = len(micro.pair.a.update.micro) == len(micro.pair.b.update.micro)
    return micro.b.outputs_restored and same_window and "precision" not in micro.context.causes


def loss(micro: MicroPair) -> Evidence | None:
    pair, mine, theirs = micro.pair, micro.a.loss, micro.b.loss
    if not micro.loss_differs:
        return None
    if mine.scale != theirs.scale and micro.context.both_current:
        return OtherLossScale(rows=[["loss scale", mine.scale or 1.0, theirs.scale or 1.0]], subject="loss scale")
    if mine.scale != theirs.scale:  # Format 1 has the scaled value.
        mine, theirs = (structs.replace(each, value=each.value * (each.scale or 1)) for each in (mine, theirs))
    if micro.context.close([mine.value], [theirs.value]):
        return None
    rows: list[Row] = [["loss given to backward", mine.value, theirs.value]]
    same_function = mine.function == theirs.function
    if not same_function:
        rows.append(["loss function", mine.function, theirs.function])
    if short := _short_window(micro, rows):
        return short
    if ratio := _whole_ratio(mine.value, theirs.value):
        smaller = pair.b if abs(theirs.value) < abs(mine.value) else pair.a
        by_the_window = same_function and ratio == len(pair.a.update.micro)
        return ScaledLoss(micro.number, ratio, by_the_window, side=smaller.who, rows=rows, focus=Focus.LOSS)
    if same_function and mine.target and theirs.target and mine.target != theirs.target:
        return OtherTargets(micro.number, rows=rows, alternatives=["loss"], focus=Focus.LOSS)
    agree = micro.outputs == "same" or micro.b.outputs_restored
    distance = relative([mine.value], [theirs.value])
    unsure = [] if agree else ["forward"]
    return OtherLoss(micro.number, agree, rows=rows, distance=distance, alternatives=unsure, focus=Focus.LOSS)
