"""What to change. The evidence chooses a topic of the TOML files, and the framework at fault its wording."""

import tomllib
from pathlib import Path

from parity.compare import noise
from parity.compare.equivalence import dealer
from parity.compare.evidence import Evidence, Found
from parity.compare.replay import aligner, epochs, sampling
from parity.compare.stages import (
    accumulation,
    data,
    dealt,
    edits,
    evaluation,
    forward,
    gradients,
    initial,
    loss,
    optimizer,
    overflow,
    predictions,
    randomness,
    schedule,
    scored,
    steps,
    topology,
    trainable,
)
from parity.compare.warnings import coverage, evaluating, loading, training
from parity.compare.warnings import noise as same_noise
from parity.report.advice import resuming
from parity.report.advice.refined import owner, refine

FIXES: dict[str, dict[str, str]] = {
    topic: fixes
    for file in Path(__file__).parent.glob("*.toml")
    for topic, fixes in tomllib.loads(file.read_text()).items()
}
_SAME_AS = {
    "ranks-drift": "gradient-sync",
    "dropout-in-eval-mode": "train-mode",
    "evaluates-in-train-mode": "eval-mode",
}


def _topic(evidence: Evidence) -> str:
    """A pattern that is not named here gets the topic of its cause."""
    match evidence:
        case coverage.NeverSeen(twice=True):
            return "sharded-twice"
        case loading.NotLoaded() | initial.MissedByALoad():
            return "prefix" if evidence.load.prefix else "weights-not-loaded"
        case initial.Unregistered():
            return "register"
        case evaluating.Padded() if evidence.of.by_accelerate:
            return "gather-for-metrics"
        case same_noise.SameNoise() if evidence.noise.ranks > 1:
            return "noise-by-rank"
        case initial.NeverFilled():
            return "fill-buffer"
        case loss.ShortWindow():
            return "short-window"
        case accumulation.Leaked():
            return "zero-before"
        case gradients.ClipsScaled():
            return "unscale"
        case gradients.ClipsEarly():
            return "clip-once"
        case gradients.Starved():
            return "reentrant"
        case data.ShortBatch():
            return "drop-last" if evidence.dropped else "even-batches"
        case data.OtherMasking():
            return "masking"
        case forward.CompilersNoise():
            return "fallback-random"
        case randomness.WorkersRepeat():
            return "repeated-noise"
        case schedule.OtherRate(settings=[_, *_], cadence=None, by_ranks=False):
            return "schedule-settings"
        case training.StillWeights(half=str()):
            return "master-weights"
        case topology.OtherShards():
            return "shards"
        case dealer.OtherGlobalBatch(repeating=True):
            return "ranks-see-same-examples"
        case dealer.OtherGlobalBatch():
            return "global-batch"
        case dealt.Unsynchronised(sharded=True):
            return "unsharded"
        case dealt.Unsynchronised() if len(evidence.names) < evidence.of:
            return "outside-the-wrapper"
        case scored.BatchStatistics():
            return "batch-statistics"
        case scored.MeanOfMeans():
            return "mean-of-means"
        case scored.InBatchNegatives():
            return "in-batch-negatives"
        case scored.OtherScale(like=["micro-batches"]):
            return "loss-scale"
        case scored.OtherScale(like=[_, *_]):
            return "divide-once"
        case scored.OtherOutputs():
            return "model-code"
        case scored.ClipsByShard():
            return "clip-whole"
        case scored.OtherGivenWeights():
            return "weights"
        case schedule.OtherRate(by_ranks=True, cadence=None):
            return "rate-by-ranks"
        case initial.Architecture():
            return "architecture"
        case initial.NotAnotherDraw():
            return "initialiser"
        case aligner.LoadsAlone():
            return "missing-keys"
        case aligner.LoadsOthers() | aligner.FrozenAndNotDrawn():
            return "same-weights"
        case trainable.MoreOptimizers():
            return "optimizers"
        case gradients.ClipsLate():
            return "clip-before-the-step"
        case accumulation.OtherZeroing() | accumulation.ClearsBeforeTheStep():
            return "zeroing"
        case data.OtherBatchSize() | epochs.OrderFault(symptom="batch size"):
            return "batch-size"
        case data.OtherOrder(stale=True) | epochs.OrderFault(symptom="no shuffle" | "same order"):
            return "same-order-each-epoch"
        case epochs.OrderFault(symptom="shared examples"):
            return "ranks-see-same-examples"
        case randomness.OtherState(reason="unwatched"):
            return f"{evidence.subject}-seed"
        case randomness.OtherState(reason="extra draw"):
            return "extra-draw"
        case aligner.RepeatsItsState():
            return "seed-once"
        case loss.ScaledLoss(by_the_window=True):
            return "loss-scale"
        case schedule.OtherRate(cadence=schedule.Cadence()):
            return "schedule-cadence"
        case edits.Edited() | edits.OtherAtExit() | optimizer.OtherStep(setting=None, rebuilt=None):
            return "weights"
        case gradients.Swapped():
            return "swapped"
        case steps.OtherStepSize():
            return "step"
        case loss.OtherLossScale():
            return "scaler"
        case sampling.OtherOdds():
            return "sampler-weights"
        case overflow.LaterUnknown() | overflow.LaterLosses():
            return "shorter-window"
        case predictions.Misplaced():
            return "row-order"
        case predictions.OtherOutput() | evaluation.OutOfTurn() | overflow.OtherUnusedPasses():
            return "evaluated-model"
        case evaluation.EvaluatesInTrainMode():
            return "eval-mode"
        case evaluation.OtherAutocast():
            return "precision"
    return _SAME_AS.get(evidence.cause, evidence.cause)


def advise(found: Found) -> str:
    evidence = found.evidence
    if isinstance(evidence, noise.NoiseUnderReplay):
        return advise(evidence.first)
    if found.setup_explains:
        return FIXES["setup"]["torch"]
    topic = refine(found, _topic(evidence)) if found.detailed else _topic(evidence)
    topic = (found.resumed and resuming.topic(evidence)) or topic
    return FIXES[topic].get(owner(found, topic), FIXES[topic]["torch"])
