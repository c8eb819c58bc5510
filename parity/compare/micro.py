"""One micro-batch of both runs, and what can be said of it before any cause is named.

Two scripts that do the same thing may still hand their models other fields, or draw a model's boundary elsewhere.
So a difference in batches, modes or random state is a cause only where the numbers that follow from it differ too.
"""

from typing import Literal

from parity.compare.numbers import elements
from parity.compare.pair import Pair
from parity.trace.format import Record

Fields = list[list[str]]


def contents(fields: Fields) -> set[tuple[int, str]]:
    """Fields by content, whatever their names, order and reshaping."""
    return {(elements(layout), digest) for _, layout, digest in fields}


def agree(a: Fields, b: Fields) -> bool:
    """Whether one side has all the other's fields."""
    mine, theirs = contents(a), contents(b)
    return mine <= theirs or theirs <= mine


def batch_fields(micro: Record) -> Fields:
    return [field for batch in micro.get("batches", ()) for field in batch["fields"]]


def input_fields(micro: Record) -> Fields:
    inputs = micro.get("inputs", [])
    return micro["batches"][0]["fields"] if inputs == "batch" else inputs


def _layouts(fields: Fields) -> list[str]:
    return sorted(layout for _, layout, _ in fields)


def _outputs(a: Record, b: Record) -> Literal["same", "differ", "unknown"]:
    if "calls" not in a or "calls" not in b:
        return "unknown"
    if a["outputs"] and contents(a["outputs"]) == contents(b["outputs"]):
        return "same"
    if not a["last"] or not b["last"]:
        return "differ" if a["calls"] == b["calls"] else "unknown"
    if a["calls"] == b["calls"]:
        if (a["last"], a.get("lasts")) != (b["last"], b.get("lasts")):
            return "differ"
        return "unknown" if _layouts(a["outputs"]) == _layouts(b["outputs"]) else "same"
    digests = [{micro["last"][1], *(digest for _, _, digest in micro["outputs"])} for micro in (a, b)]
    if a["last"][1] in digests[1] or b["last"][1] in digests[0]:
        return "same"
    return "unknown"


class Micro:
    def __init__(self, pair: Pair, index: int) -> None:
        self.pair, self.index = pair, index
        self.a, self.b = a, b = self.records = pair.a.update["micro"][index], pair.b.update["micro"][index]
        self.same_calls = "calls" in a and a["calls"] == b.get("calls")
        self.outputs = _outputs(a, b)
        self.loss_differs = a["loss"]["digest"] != b["loss"]["digest"]
        mine, theirs = input_fields(a), input_fields(b)
        self.inputs_agree = bool(mine and theirs) and agree(mine, theirs)
        comparable = self.same_calls and mine and _layouts(mine) == _layouts(theirs)
        self.suspect = self.loss_differs or self.outputs == "differ" or bool(comparable and not self.inputs_agree)
        self.forward_suspect = self.suspect and self.outputs != "same" and "calls" in a and "calls" in b

    @property
    def inputs_differ_first(self) -> bool:
        """Whether the inputs differ for a reason of their own: a later call's may come from an earlier call."""
        mine, theirs = (input_fields(record) for record in self.records)
        if self.same_calls and "chain" in self.a and "chain" in self.b:
            steps = zip(self.a["chain"], self.b["chain"], strict=False)  # Each call's inputs, then its output.
            first = next((place for place, (x, y) in enumerate(steps) if x != y), 1)
            return first % 2 == 0 and not self.inputs_agree
        if "chain" in self.a or "chain" in self.b:
            return not (contents(mine[:1]) <= contents(theirs) or contents(theirs[:1]) <= contents(mine))
        return not self.inputs_agree

    @property
    def which(self) -> str:
        """Words that place this micro-batch, where the update has several."""
        return f" in micro-batch {self.index + 1}" if len(self.pair.a.update["micro"]) > 1 else ""


def other_draws(micro: Micro, key: str) -> list[str]:
    """The random streams that both runs drew from, in other states: `rng` during the pass, or `drawn` just before."""
    mine, theirs = (record.get(key, {}) for record in micro.records)
    return [name for name in mine if theirs.get(name, mine[name]) != mine[name]]
