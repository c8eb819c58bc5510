"""Faults that one run shows by itself."""

from typing import Any

from parity.compare.fixes import fix
from parity.compare.micro import batch_fields, input_fields
from parity.compare.result import Finding
from parity.compare.runs import Rank, Run
from parity.console import plural
from parity.trace.format import Record, unpack

_OPENING = 8
"""Batches that must come round again in order before an epoch counts as a repeat."""


def _identity(micro: Record) -> Any:
    """The same for the same examples: their indices, or else their content."""
    batches = micro.get("batches")
    return [batch.get("indices") or batch["fields"] for batch in batches] if batches else input_fields(micro)


def _same_examples(a: Record, b: Record) -> bool:
    """Equal indices are not enough, as each rank may hold its own shard. The last field is usually the label."""
    mine, theirs = (batch_fields(micro) or input_fields(micro) for micro in (a, b))
    return bool(mine) and (mine == theirs or (_identity(a) == _identity(b) and mine[-1:] == theirs[-1:]))


class Health:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.found: dict[str, Finding] = {}
        self._opening: list[Any] = []
        self._previous: Any = None
        self._seen = self._matched = self._period = self._repeat_at = 0
        self._shared_batches = 0

    def _warn(
        self, cause: str, evidence: str, advice: str, update: int, rank: int = 0, subject: str | None = None
    ) -> None:
        warning = Finding(cause, evidence, advice, update, rank, [rank], subject, side=self.run.label)
        self.found.setdefault(cause, warning)

    def watch(self) -> None:
        """Call at each update."""
        ranks = [rank for rank in self.run.ranks.values() if rank.update]
        if not ranks:
            return
        first, update = ranks[0], ranks[0].updates
        for rank in ranks[1:]:
            if rank.update["weights"]["digest"] != first.update["weights"]["digest"]:
                evidence = f"The weights of rank {rank.number} have drifted from those of rank {first.number}."
                self._warn("ranks-drift", evidence, fix("gradient-sync", first.framework), update, rank.number)
        openers = [micro for rank in ranks[:2] for micro in rank.update["micro"][:1]]
        self._shared_batches += len(openers) == 2 and _same_examples(*openers)
        for micro in first.update["micro"]:
            modes = micro.get("modes", {})
            if "dropout off" in modes and "dropout on" not in modes:
                evidence = "Training runs with its dropout layers in eval mode, so nothing is dropped."
                self._warn("dropout-in-eval-mode", evidence, fix("train-mode", first.framework), update, first.number)
            self._watch_order(_identity(micro), first)

    def _watch_order(self, batch: Any, rank: Rank) -> None:
        if not batch or batch == self._previous or "same-order-each-epoch" in self.found:
            return
        self._previous = batch
        if self._matched < len(self._opening) and batch == self._opening[self._matched]:
            if not self._matched:
                self._period, self._repeat_at = self._seen, rank.updates
            self._matched += 1
            if self._matched == min(self._period, _OPENING) and self._period > 1:
                evidence = "The second epoch visits the examples in the same order as the first."
                self._warn(
                    "same-order-each-epoch", evidence, fix("same-order", rank.framework), self._repeat_at, rank.number
                )
        else:
            self._matched = 0
        if len(self._opening) < _OPENING and not self._matched:
            self._opening.append(batch)
        self._seen += 1

    def warnings(self) -> list[Finding]:
        """Call once the run has been read to its end."""
        run, first = self.run, self.run.first
        if first is None or not run.updates:
            return []
        if self._shared_batches > run.updates / 2:
            evidence = "The ranks train on the same examples, so the extra ones add nothing."
            self._warn("ranks-see-same-examples", evidence, fix("same-examples", first.framework), 1, 1)
        if "detail" in first.end.get("weights", {}):
            final = unpack(first.end["weights"]["detail"])
            still = [
                n for n in sorted(first.trained) if n in final and final[n][0] == int(first.tensors[n]["digest"], 16)
            ]
            if still:
                evidence = (
                    f"{len(still)} of the optimizer's {plural(len(first.trained), 'tensor')} never changed, "
                    f"the first being {first.name(still[0])}."
                )
                advice = "check that they are used in the forward pass, and that the learning rate is not zero."
                self._warn("weights-never-change", evidence, advice, run.updates, first.number, first.name(still[0]))
        return list(self.found.values())
