"""One micro-batch of both runs, and what can be said of it before any cause is named.

Two scripts that do the same thing may still hand their models other fields, or draw a model's boundary elsewhere.
So a difference in batches, modes or random state is a cause only where the numbers that follow from it differ too.
"""

from collections.abc import Iterator
from typing import Literal

from parity.compare.pairing.pair import Pair
from parity.trace.balance import elements
from parity.trace.schema import Field, Micro


def contents(fields: list[Field]) -> set[tuple[int, str]]:
    """Fields by content, whatever their names, order and reshaping."""
    return {(elements(field.layout), field.digest) for field in fields}


def agree(a: list[Field], b: list[Field]) -> bool:
    """Whether one side has all the other's fields."""
    mine, theirs = contents(a), contents(b)
    return mine <= theirs or theirs <= mine


def other_states(mine: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """The random streams that both runs drew from, in other states."""
    return [name for name, state in mine.items() if theirs.get(name, state) != state]


def _layouts(fields: list[Field]) -> list[str]:
    return sorted(field.layout for field in fields)


def _outputs(a: Micro, b: Micro) -> Literal["same", "differ", "unknown"]:
    if not (a.calls and b.calls):
        return "unknown"
    if a.outputs and contents(a.outputs) == contents(b.outputs):
        return "same"
    if not a.last or not b.last:
        return "differ" if a.calls == b.calls else "unknown"
    if a.calls == b.calls:
        if (a.last, a.lasts) != (b.last, b.lasts):
            return "differ"
        return "unknown" if _layouts(a.outputs) == _layouts(b.outputs) else "same"
    mine, theirs = ({field.digest for field in micro.outputs} for micro in (a, b))
    if a.last[1] == b.last[1] or a.last[1] in theirs or b.last[1] in mine:
        return "same"
    return "unknown"


class MicroPair:
    def __init__(self, pair: Pair, index: int) -> None:
        self.pair, self.context = pair, pair.context
        self.a, self.b = a, b = self.records = pair.a.update.micro[index], pair.b.update.micro[index]
        self.number = index + 1 if len(pair.a.update.micro) > 1 else None
        """Its place from 1, where the update has several."""
        self.both_called = bool(a.calls and b.calls)
        self.same_calls = self.both_called and a.calls == b.calls
        self.outputs = _outputs(a, b)
        self.loss_differs = a.loss.digest != b.loss.digest
        mine, theirs = a.input_fields(), b.input_fields()
        self.inputs_agree = bool(mine and theirs) and agree(mine, theirs)
        comparable = self.same_calls and bool(mine) and _layouts(mine) == _layouts(theirs)
        self.suspect = self.loss_differs or self.outputs == "differ" or (comparable and not self.inputs_agree)
        # Replay has put the other's outputs in place of these, so the loss cannot tell.
        self.suspect |= b.outputs_restored and self.same_calls and self.outputs == "unknown"
        self.forward_suspect = self.suspect and self.outputs != "same" and self.both_called

    @property
    def inputs_differ_first(self) -> bool:
        """Whether the inputs differ for a reason of their own: a later call's may come from an earlier call."""
        if self.same_calls and self.a.chain and self.b.chain:
            steps = zip(self.a.chain, self.b.chain, strict=False)
            first = next((place for place, (x, y) in enumerate(steps) if x != y), None)
            at_an_input = first is not None and first % 2 == 0
            return at_an_input and not self.inputs_agree
        if self.a.chain or self.b.chain:
            mine, theirs = self.a.input_fields(), self.b.input_fields()
            return not (contents(mine[:1]) <= contents(theirs) or contents(theirs[:1]) <= contents(mine))
        return not self.inputs_agree


def micro_batches(pairs: dict[int, Pair]) -> Iterator[dict[int, MicroPair]]:
    counts = {rank: min(len(side.update.micro) for side in pair.sides) for rank, pair in pairs.items()}
    for index in range(max(counts.values(), default=0)):
        yield {rank: MicroPair(pair, index) for rank, pair in pairs.items() if index < counts[rank]}
