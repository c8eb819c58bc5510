"""Warnings about parts of a model that do not take part in training."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Rank, Run
from parity.compare.warnings.watch import Watch
from parity.console import plural


class DropoutOff(Evidence):
    cause = "dropout-in-eval-mode"

    def sentence(self, a: Who, b: Who) -> str:
        return "Training runs with its dropout layers in eval mode, so nothing is dropped."


class StillWeights(Evidence):
    cause = "weights-never-change"
    count: int
    of: int

    def sentence(self, a: Who, b: Who) -> str:
        tensors = plural(self.of, "tensor")
        return f"{self.count} of the optimizer's {tensors} never changed, the first being {self.subject}."


class DropoutWatch(Watch):
    def at_update(self, run: Run) -> Evidence | None:
        rank = run.active[0]
        if any(micro.modes.dropout_off and not micro.modes.dropout_on for micro in rank.update.micro):
            return DropoutOff(side=rank.who, update=rank.updates, rank=rank.number)
        return None


def _unchanged(rank: Rank) -> set[int]:
    final = rank.end.weights.detail.summaries() if rank.end and rank.end.weights.detail else {}
    return {number for number, (digest, _) in final.items() if digest == int(rank.tensors[number].digest, 16)}


class StillWeightsWatch(Watch):
    def at_end(self, run: Run) -> Evidence | None:
        rank = run.first
        if not rank:
            return None
        still = sorted(rank.trained & _unchanged(rank))
        for other in run.ranks.values() if rank.sharded else ():  # A shard may be empty, or hold only unused rows.
            unchanged = _unchanged(other)
            still = [number for number in still if number in unchanged]
        if not still:
            return None
        return StillWeights(len(still), len(rank.trained), subject=rank.name(still[0]), rank=rank.number)
