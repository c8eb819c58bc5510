"""Scripts that only predict. Their outputs decide, and their weights explain."""

from parity.compare.closeness import apart
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.pair import Pair
from parity.compare.stages.evaluation import OtherPredictions, difference
from parity.compare.stages.initial import other_start


class OtherInference(Evidence):
    cause = "forward"

    def sentence(self, a: Who, b: Who) -> str:
        return f"From the same weights and inputs, the model's outputs differ {apart(self.distance)}."


def inference(pair: Pair) -> Evidence | None:
    if pair.a is not pair.context.runs[0].first or not (found := difference(pair.context)):
        return None
    if not isinstance(found, OtherPredictions):
        return found
    if start := other_start(pair, seen=0):
        return start
    return OtherInference(rows=found.rows, distance=found.distance) if found.same_batches else found
