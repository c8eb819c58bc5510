"""What a forward pass gives, and the buffers that it leaves."""

import math

from parity.compare.closeness import LAST_BITS, apart, relative
from parity.compare.evidence import Evidence, Focus, Row, Who, in_micro_batch
from parity.compare.pairing.gaps import gap_rows
from parity.compare.pairing.micro import MicroPair
from parity.compare.pairing.pair import Pair
from parity.compare.stages.initial import never_filled
from parity.trace.balance import elements
from parity.trace.schema import NO_SKETCH, UNCHANGED, Packed, Values

_NO_TENSORS = Values(UNCHANGED, NO_SKETCH, Packed([], b""))


class OtherOutputs(Evidence):
    cause = "forward"
    micro: int | None
    same_shapes: bool
    after_layers: bool

    def sentence(self, a: Who, b: Who) -> str:
        what = "model's outputs" if self.same_shapes else "model's outputs differ, and the losses"
        text = (
            f"From the same weights and inputs, the {what} differ {apart(self.distance)}{in_micro_batch(self.micro)}."
        )
        return f"{text} The last layer with weights still agrees." if self.after_layers else text


class OtherBuffers(Evidence):
    cause = "forward"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"The outputs agree, but the values of {self.subject or 'the buffers'} now differ "
            f"{apart(self.distance)}: another momentum, or an extra pass in train mode."
        )


class CompilersNoise(Evidence):
    cause = "rng"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"Both models draw random numbers from the same state, but only {self.side} is compiled, "
            "and the compiler makes its dropout masks in another way."
        )


def _compiled_noise(micro: MicroPair, rows: list[Row], distance: float) -> Evidence | None:
    compiled = [side for side in micro.pair.sides if side.update.detail.compiled is not None]
    known = micro.context.both_current and all(side.update.gradients.detail for side in micro.pair.sides)
    if not (known and len(compiled) == 1 and micro.a.rng and micro.b.rng and distance > LAST_BITS):
        return None
    where = compiled[0].at("compiles", compiled[0].update.detail.compiled)
    return CompilersNoise(side=compiled[0].who, rows=rows, where=where, alternatives=["forward"])


def outputs(micro: MicroPair) -> Evidence | None:
    a, b = micro.records
    if not micro.forward_suspect:
        if micro.outputs == "unknown" and micro.same_calls:
            micro.context.leave("the models' outputs in training, which differ in a part that reaches no loss")
        return None
    # With the last layers agreeing, the difference is the model's only if the loss is of the same kind on both sides.
    after_layers = micro.outputs == "unknown" and micro.same_calls
    if after_layers and a.loss.function != b.loss.function:
        return None
    last_layers_alike = a.last and b.last and a.last[0] == b.last[0]
    if micro.outputs == "unknown" and not after_layers and not last_layers_alike:
        return None  # The outputs cannot be compared: the loss's check says what is known.
    shapes = [sorted(field.layout for field in record.outputs if not field.layout.endswith("[]")) for record in (a, b)]
    alike = shapes[0] == shapes[1]
    masked = not math.isfinite(a.sketch[0]) and not math.isfinite(b.sketch[0])
    if micro.context.closeness and (masked or not alike):
        micro.context.inexact = True
        return None  # Outputs of other shapes, or with infinities, cannot be measured, so the loss is the judge.
    if alike and micro.context.close(a.sketch, b.sketch, sum(map(elements, shapes[0]))):
        return None
    rows: list[Row] = [["norm of the outputs", a.sketch[0], b.sketch[0]]] if alike else []
    if a.modes.rates != b.modes.rates:
        rows.append(["dropout rates", a.modes.rates, b.modes.rates])
    rows.append(["loss", a.loss.value, b.loss.value])
    distance = relative(a.sketch, b.sketch) if alike else relative([a.loss.value], [b.loss.value])
    unsure = ["loss"] if after_layers else []
    return (
        never_filled(micro.pair)
        or _compiled_noise(micro, rows, distance)
        or OtherOutputs(
            micro.number, alike, after_layers, rows=rows, distance=distance, alternatives=unsure, focus=Focus.FORWARD
        )
    )


def buffers(pair: Pair) -> Evidence | None:
    if not (gaps := pair.gaps(pair.a.update.buffers or _NO_TENSORS, pair.b.update.buffers or _NO_TENSORS)):
        return None
    rows = gap_rows(gaps, "norm")
    return OtherBuffers(subject=gaps[0].name or None, rows=rows, distance=gaps[0].distance, focus=Focus.BUFFERS)
