"""The topics for a resumed run, whose fix is nearly always to save and restore something."""

from parity.compare.evidence import Evidence
from parity.compare.stages import loss
from parity.compare.stages.resuming import layouts, position, stepping, streams, weights

_AS_EVER = ("topology", "train-mode", "trainable", "precision", "leftover-files", "nondeterminism")
_BY_CAUSE = ("initial-weights", "optimizer-state", "learning-rate", "weight-average", "rng", "run-length", "optimizer")


def topic(evidence: Evidence) -> str | None:
    match evidence:
        case weights.NotRestored(only_buffers=True):
            return "resume-buffers"
        case weights.NoSuchWeights(names=[_, *_], loads=True) | weights.NotRestored():
            return "resume-same-weights"
        case stepping.LostSlots(empty=False):
            return "resume-same-state"
        case stepping.LostSchedule() if evidence.steps[0] == evidence.steps[1]:
            return "resume-same-schedule"
        case loss.OtherLossScale():
            return "resume-scaler"
        case streams.AnotherRanksStream():
            return "resume-each-rank"
        case streams.DrawnSince():
            return "resume-later"
        case streams.LostStream() if evidence.subject in ("python", "numpy"):
            return "resume-other-streams"
        case position.OtherNoise():
            return "resume-augmentation"
        case position.EndsEarly():
            return "resume-epoch-end"
        case position.OtherEpoch():
            return "resume-epoch"
        case position.NewOrder() | layouts.OtherGlobalPlace(shift=None):
            return "resume-order"
        case position.BeganAgain() if evidence.epoch != evidence.expected.epoch:
            return "resume-epoch-and-place"
        case position.Position() | layouts.OtherGlobalPlace():
            return "resume-place"
    if evidence.cause in _AS_EVER:
        return None
    return f"resume-{evidence.cause}" if evidence.cause in _BY_CAUSE and not evidence.after_training else "resume"
