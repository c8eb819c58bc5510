"""The weights and buffers that a resumed run starts from, and its copies of them."""

from parity.compare.closeness import apart, relative
from parity.compare.evidence import Evidence, Row, Who
from parity.compare.join import Join
from parity.compare.pairing.pair import Pair
from parity.compare.stages.resuming import at_the_join
from parity.console import plural, some
from parity.trace.balance import elements
from parity.trace.format import hexed


class NotRestored(Evidence):
    cause = "initial-weights"
    after: int
    names: list[str]
    of: int
    as_built: bool
    only_buffers: bool

    def sentence(self, a: Who, b: Who) -> str:
        text = (
            f"{b} starts from the weights that {a} has after update {self.after}, "
            f"except for {len(self.names)} of {self.of} tensors: {some(self.names)}."
        )
        return f"{text} They are as they were built." if self.as_built else text


class NoSuchWeights(Evidence):
    cause = "initial-weights"
    nearest: int
    names: list[str]
    gap: float | None
    loads: bool

    def sentence(self, a: Who, b: Who) -> str:
        if not self.names:
            return f"{b} starts from the weights that {a} starts from: it has restored none."
        nearest = f"those after update {self.nearest}" if self.nearest else "its starting weights"
        text = (
            f"No update of {a} has the weights that {b} starts from. The nearest are {nearest}, "
            f"where {some(self.names)} differ{f', the first {apart(self.gap)}' if self.gap else ''}."
        )
        return text if self.loads else f"{text} {b} loads no state dict into its model."


class LostCopy(Evidence):
    cause = "weight-average"
    latent = True
    count: int

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{a} keeps a copy of the model that no optimizer trains, such as a moving average. "
            f"{b} resumes without the values of {plural(self.count, 'tensor')} in it."
        )


def _differing(pair: Pair, join: Join) -> list[tuple[int, list[float]]]:
    """Each with the whole run's sketch."""
    a, b = pair.sides
    values, leader = join.values.get(a.number, {}), next(iter(join.values.values()), {})
    saved = {tensor.digest for each in a.saves for tensor in each.tensors}
    averaged = {a.tensors[number].model for number in join.moving if number < len(a.tensors)}
    averaged -= {a.tensors[number].model for number in a.trained}
    shares_buffers = "own buffers" not in str(a.start.setup.get("DDP", "own buffers"))
    found = []
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        if mine.kind == "cache" or number in join.moving or mine.model in averaged:
            continue
        digest, sketch = values.get(number) or (int(mine.digest, 16), mine.sketch)
        known, buffer = {hexed(digest)}, mine.kind == "buffer"
        if buffer and shares_buffers and number in leader:  # DDP sends rank 0's before each forward pass.
            known.add(hexed(leader[number][0]))
        if a.update.edited or (buffer and theirs.digest != mine.digest and a.evaluation):  # Changed since the step.
            known |= saved
        if theirs.digest not in known and not pair.context.close(sketch, theirs.sketch, elements(mine.layout)):
            found.append((number, list(sketch)))
    return found


def restored(pair: Pair) -> Evidence | None:
    (a, b), join = pair.sides, pair.context.join
    if not join or a.updates != join.update + 1:
        return None
    differing = _differing(pair, join)
    both = [(a.name(number), sketch, b.tensors[pair.tensors[number]].sketch) for number, sketch in differing]
    names = [name for name, _, _ in both]
    rows: list[Row] = [[f"norm of {name}", mine[0], theirs[0]] for name, mine, theirs in both[:3]]
    subject = names[0] if names else None
    if not join.exact:
        distance, loads = relative(*both[0][1:]) if both else 0.0, any(tensor.loaded for tensor in b.tensors)
        return NoSuchWeights(join.update, names, distance, loads, side=b.who, subject=subject, rows=rows)
    if not differing:
        return None
    as_built = all(a.tensors[number].digest == b.tensors[pair.tensors[number]].digest for number, _ in differing)
    buffers = all(a.tensors[number].kind == "buffer" for number, _ in differing)
    facts = join.update, names, len(pair.tensors), as_built, buffers
    return NotRestored(*facts, side=b.who, subject=subject, rows=rows)


def copies(pair: Pair) -> Evidence | None:
    join = pair.context.join
    if not (at_the_join(pair) and join and join.moving):
        return None
    lost = set(pair.a.update.detail.copy_digests()) - set(pair.b.update.detail.copy_digests())
    return LostCopy(len(lost), side=pair.b.who) if lost else None
