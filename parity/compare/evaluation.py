"""Checks of what the runs evaluate between updates, summed over ranks."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from parity.compare.fixes import fix
from parity.compare.numbers import apart, relative
from parity.compare.pair import Shared
from parity.compare.result import Finding
from parity.compare.runs import Run
from parity.trace.format import MASK, Record, total


@dataclass
class Totals:
    records: list[Record]

    def count(self, key: str) -> int:
        return sum(record[key] for record in self.records)

    def digest(self, key: str) -> int:
        return sum(int(record[key], 16) for record in self.records) & MASK

    def fields(self, *kinds: str) -> set[int]:
        """Each field's digest over all examples, whatever it is called."""
        sums: Counter[tuple[str, str]] = Counter()
        for record in self.records:
            for kind in kinds:
                sums.update({(kind, name): int(digest, 16) for name, digest in record[kind].items()})
        return {value & MASK for value in sums.values()}

    def models(self) -> set[str]:
        return {model for record in self.records for model in record["models"]}

    def in_train_mode(self) -> bool:
        return any(f"{kind} on" in record["modes"] for record in self.records for kind in ("dropout", "norm"))

    def sketch(self) -> list[float]:
        return total(record["sketch"] for record in self.records)


def _other_examples(a: Totals, b: Totals) -> bool:
    if a.count("examples") and b.count("examples"):
        if a.count("examples") != b.count("examples"):
            return True
        if a.digest("example_sum") == b.digest("example_sum"):
            return False
        # Fields that agree one by one, when examples do not, have been paired up differently.
        repaired = a.fields("data") == b.fields("data") and len(a.fields("data")) > 1
        return repaired or all(x.fields("data") - y.fields("data", "inputs") for x, y in ((a, b), (b, a)))
    return not a.fields("inputs") & b.fields("inputs") and not _same_outputs(a, b)


def _same_outputs(a: Totals, b: Totals) -> bool:
    if a.models() != b.models():
        return any(x.fields("last") and x.fields("last") <= y.fields("last", "outputs") for x, y in ((a, b), (b, a)))
    # A batch's mean loss depends on which examples share the batch.
    kinds = ("outputs", "scalars") if a.digest("call_sum") == b.digest("call_sum") else ("outputs",)
    mine, theirs = a.fields(*kinds), b.fields(*kinds)
    return a.fields("last") == b.fields("last") and (mine <= theirs or theirs <= mine)


def evaluation(shared: Shared) -> Finding | None:
    a, b = totals = [Totals([rank.evaluation for rank in run.ranks.values() if rank.evaluation]) for run in shared.runs]
    if not a.records and not b.records:
        return None
    labels = [run.label for run in shared.runs]
    advice = fix("evaluation", _framework(shared.runs[1]))
    rows: list[list[Any]] = [["examples evaluated", *(side.count("examples") or side.count("rows") for side in totals)]]
    if not a.records or not b.records:
        return Finding("evaluation", f"Only {labels[not a.records]} evaluates after this update.", advice, values=rows)
    if _other_examples(a, b):
        how = (
            "other examples, or the same ones prepared differently"
            if rows[0][1] == rows[0][2]
            else "other numbers of examples"
        )
        return Finding(
            "evaluation", f"After this update the runs evaluate {how}.", advice, subject="examples", values=rows
        )
    if not (a.count("examples") and b.count("examples")):
        shared.note("labels", "Evaluation uses no DataLoader, so labels that the model is not given were not compared.")
    if _same_outputs(a, b):
        return None
    if a.in_train_mode() != b.in_train_mode():
        evidence = f"{labels[b.in_train_mode()]} evaluates in train mode, with dropout or batch statistics on."
        return Finding("evaluation", evidence, "call model.eval() before evaluating.", subject="mode", values=rows)
    if (casts := [side.records[0]["autocast"] or "off" for side in totals])[0] != casts[1]:
        evidence = "The runs evaluate under different autocast settings."
        return Finding("evaluation", evidence, fix("precision"), subject="autocast", values=[["autocast", *casts]])
    # Projections depend on how examples fall to batches, and the norm does not.
    same_batches = a.digest("call_sum") == b.digest("call_sum")
    sketches = [side.sketch()[: None if same_batches else 1] for side in totals]
    if shared.close(sketches[0], sketches[1]):
        return None
    distance = relative(*sketches)
    evidence = f"On the same examples, the evaluation's outputs differ {apart(distance)}."
    if not same_batches:
        evidence += " The model is called on other batches or inputs, which alone can change last bits."
    rows += [
        ["forward passes", a.count("calls"), b.count("calls")],
        ["norm of the outputs", sketches[0][0], sketches[1][0]],
    ]
    subject = "outputs" if same_batches else "batches"
    return Finding("evaluation", evidence, advice, subject=subject, values=rows, distance=distance)


def _framework(run: Run) -> str:
    return run.first.framework if run.first else "torch"
