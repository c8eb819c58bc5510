"""Warnings about parts of a model that do not take part in training."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Rank, Run
from parity.compare.warnings.watch import Watch
from parity.console import plural

_ROUNDING = 1e-5


class DropoutOff(Evidence):
    cause = "dropout-in-eval-mode"

    def sentence(self, a: Who, b: Who) -> str:
        return "Training runs with its dropout layers in eval mode, so nothing is dropped."


class StillWeights(Evidence):
    cause = "weights-never-change"
    count: int
    of: int
    half: str | None = None
    """The first one's dtype, if that is of half precision and it did get a gradient."""

    def sentence(self, a: Who, b: Who) -> str:
        tensors = plural(self.of, "tensor")
        text = f"{self.count} of the optimizer's {tensors} never changed, the first being {self.subject}."
        return f"{text} It gets gradients, but is kept in {self.half}, which loses small steps." if self.half else text


class DropoutWatch(Watch):
    def at_update(self, run: Run) -> Evidence | None:
        rank = run.active[0]
        if any(micro.modes.dropout_off and not micro.modes.dropout_on for micro in rank.update.micro):
            return DropoutOff(side=rank.who, update=rank.updates, rank=rank.number)
        return None


def _unchanged(rank: Rank) -> set[int]:
    final = rank.end.weights.detail.summaries() if rank.end and rank.end.weights.detail else {}
    starts = {number: int(tensor.digest, 16) for number, tensor in enumerate(rank.tensors)}
    return {number for number, (digest, _) in final.items() if digest == starts.get(number)}


class StillWeightsWatch(Watch):
    def __init__(self) -> None:
        self.shares: dict[int, float] = {}
        """Of each tensor's gradient in its optimizer's first step, to the largest."""

    def at_update(self, run: Run) -> None:
        rank = run.active[0]
        if rank.optimizer.steps == 1 and (detail := rank.update.gradients.detail):
            norms = {number: sketch[0] for number, (_, sketch) in detail.summaries().items()}
            largest = max(norms.values(), default=0)
            self.shares |= {number: norm / largest for number, norm in norms.items() if largest}

    def _cancelled(self, rank: Rank, number: int) -> bool:
        """A bias before a norm or a softmax gets only rounding error for a gradient."""
        return "," not in rank.tensors[number].layout and self.shares.get(number, 1) < _ROUNDING

    def at_end(self, run: Run) -> Evidence | None:
        rank = run.first
        if not rank:
            return None
        still = sorted(number for number in rank.trained & _unchanged(rank) if not self._cancelled(rank, number))
        for other in run.ranks.values() if rank.sharded else ():  # A shard may be empty, or hold only unused rows.
            unchanged = _unchanged(other)
            still = [number for number in still if number in unchanged]
        if not still:
            return None
        dtype = rank.tensors[still[0]].layout.partition("[")[0]
        half = dtype if "float16" in dtype and self.shares.get(still[0]) and any(rank.optimizer.lr) else None
        return StillWeights(len(still), len(rank.trained), half, subject=rank.name(still[0]), rank=rank.number)
