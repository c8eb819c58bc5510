"""A forward pass: its train flags and precision, what it gives, and the buffers that it leaves."""

import math

from parity.compare.comparators import LIMIT
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, Row, Who, explained_by, found
from parity.compare.pairs import GlobalUpdate, MicroPair, Pair, worst
from parity.compare.sketches import LAST_BITS, relative
from parity.trace.balance import elements
from parity.trace.schema import Micro, Modes

OUTPUT_LIMIT = 2 * LIMIT
"""An output is one short sketch, whose score scatters more than a tensor's."""
_DROWNED = 1e-6
"""A gap in the outputs under this, beside a clear one in the losses, is lost among large values such as a mask's."""


def in_eval_mode(modes: Modes, side: Who) -> Evidence:
    return found(
        "train-mode", "eval-mode", micro=None, side=side, subject=modes.eval if isinstance(modes.eval, str) else None
    )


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
    return in_eval_mode(modes, side.who).but(micro=micro.number, rows=rows)


def precision(micro: MicroPair) -> Evidence | None:
    if not micro.forward_suspect:
        return None
    setups = [side.start.setup for side in micro.pair.sides]
    rows: list[Row] = [["autocast", *(record.autocast or "off" for record in micro.records)]]
    if any(setup.get("gpu") for setup in setups):
        name = "TF32" if all("TF32" in setup for setup in setups) else "matmul precision"
        rows.append([name, *(setup.get(name) for setup in setups)])
    rows = [row for row in rows if row[1] != row[2]]
    if not rows:
        return None
    seen = found("precision", "setting", what=f"In the forward pass, {rows[0][0]}", subject=rows[0][0])
    return seen.but(side=micro.pair.b.who, rows=rows)


def other_modes(a: Micro, b: Micro) -> bool:
    return bool(a.modes.eval) != bool(b.modes.eval) or a.autocast != b.autocast


def _unsaved_buffer(micro: MicroPair, seen: Evidence) -> Evidence | None:
    """One that has another dtype, or was only set aside, and so holds zeros or numbers of no sensible size."""
    pair = micro.pair
    for number, other in pair.tensors.items() if pair.a.updates == 1 else ():
        mine, theirs, name = pair.a.tensors[number], pair.b.tensors[other], pair.a.name(number)
        if not mine.kind == theirs.kind == "cache":
            continue
        odd = found("initial-weights", "unsaved-buffer", subject=name, alternatives=["forward"], focus=Focus.WEIGHTS)
        empty = [not 1e-20 < tensor.sketch[0] < 1e20 for tensor in (mine, theirs)]
        if mine.layout == theirs.layout and empty[0] != empty[1]:
            row = [f"norm of {name}", mine.sketch[0], theirs.sketch[0]]
            return odd.but(unfilled=True, side=pair.sides[empty[1]].who, rows=[row])
        dtypes = [tensor.layout.partition("[")[0] for tensor in (mine, theirs)]
        if dtypes[0] != dtypes[1] and all("float" in each for each in dtypes) and mine.sketch != theirs.sketch:
            return odd.but(unfilled=False, rows=[[f"dtype of {name}", *dtypes]])
    return None


def _compiled_noise(micro: MicroPair, seen: Evidence) -> Evidence | None:
    compiled = [side for side in micro.pair.sides if side.update.detail.compiled is not None]
    known = not micro.context.format_1 and all(side.update.gradients.detail for side in micro.pair.sides)
    if not (known and len(compiled) == 1 and micro.a.rng and micro.b.rng and (seen.distance or 0) > LAST_BITS):
        return None
    where = compiled[0].at("compiles", compiled[0].update.detail.compiled)
    return found("rng", "compiled", side=compiled[0].who, rows=seen.rows, where=where, alternatives=["forward"])


@explained_by(_unsaved_buffer, _compiled_noise)
def outputs(micro: MicroPair) -> Evidence | None:
    a, b = micro.records
    after_layers = micro.outputs == "unknown" and micro.same_calls
    if not micro.forward_suspect:
        if after_layers:
            micro.context.leave("the models' outputs in training, which differ in a part that reaches no loss")
        return None
    # With the last layers agreeing, the difference is the model's only if the loss is of the same kind on both sides.
    if after_layers and a.loss.function != b.loss.function:
        return None
    last_layers_alike = a.last and b.last and a.last[0] == b.last[0]
    if micro.outputs == "unknown" and not after_layers and not last_layers_alike:
        return None  # The outputs cannot be compared: the loss's check says what is known.
    shapes = [sorted(field.layout for field in record.outputs if not field.layout.endswith("[]")) for record in (a, b)]
    alike = shapes[0] == shapes[1]
    masked = not math.isfinite(a.sketch[0]) and not math.isfinite(b.sketch[0])
    if micro.context.tolerance and (masked or not alike):
        micro.context.tolerate()
        return None  # Outputs of other shapes, or with infinities, cannot be measured, so the loss is the judge.
    if alike and micro.context.close(a.sketch, b.sketch, sum(map(elements, shapes[0]))):
        return None
    rows: list[Row] = [["norm of the outputs", a.sketch[0], b.sketch[0]]] if alike else []
    if a.modes.rates != b.modes.rates:
        rows.append(["dropout rates", a.modes.rates, b.modes.rates])
    by_the_outputs, by_the_loss = relative(a.sketch, b.sketch), relative([a.loss.value], [b.loss.value])
    by_outputs = alike and (by_the_outputs > _DROWNED or by_the_loss < LAST_BITS)
    return found(
        "forward",
        "outputs",
        micro=micro.number,
        same_shapes=by_outputs,
        rows=[*rows, ["loss", a.loss.value, b.loss.value]],
        distance=by_the_outputs if by_outputs else by_the_loss,
        alternatives=["loss"] if after_layers else [],
        focus=Focus.FORWARD,
    )


def whole_outputs(whole: GlobalUpdate) -> Evidence | None:
    """The gradients decide, and the outputs tell whether their gap arose here."""
    if not (scores := whole.proven_gap()):
        return None
    scored, sides, norms = whole.scored, whole.context.sides, [each.batch_norm for each in whole.observed]
    frozen = [next((m.modes for m in run.micro_batches() if m.modes.norm_off), None) for run in whole.runs]
    if norms[0] != norms[1] and (modes := frozen[norms[0]]):
        return in_eval_mode(modes, sides[norms[0]])
    sizes, differ = whole.examples_at_once(), scored.outputs and scored.outputs.value > OUTPUT_LIMIT
    split = sizes.index(min(sizes))
    if sizes[0] != sizes[1] and norms[split] and (differ or not (scores.factor or scored.mean_of_means)):
        row = ["examples in a forward pass", *sizes]
        return found("forward", "batch-statistics", side=sides[split], **whole.measure(scores, row))
    return found("forward", "global-batch", **whole.measure(scores)) if differ else None


def unsaved_buffers(context: Context) -> Evidence | None:
    row = context.failed_check("buffers")
    if row and context.spreading:
        context.unjudged["buffers"] = None
    return found("forward", "buffers", subject=row[0], rows=[row]) if row and not context.spreading else None


def whole_unsaved_buffers(context: Context) -> None:
    """One may hold something of the last micro-batch, which another layout cuts otherwise."""
    if row := context.failed_check("buffers"):
        context.leave_replaced(f"{row[0]}, a buffer that is not saved, and that differs")


def buffers(pair: Pair) -> Evidence | None:
    gaps = pair.changes("buffers")
    return found("forward", "buffers", **worst(gaps, "norm"), focus=Focus.BUFFERS) if gaps else None
