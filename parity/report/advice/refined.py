"""Topics that follow from what is known beside the evidence: the operation, the order of events and the settings."""

from parity.compare.circumstances import LoaderSettings, OtherEvents
from parity.compare.evidence import Evidence, Found
from parity.compare.operations import patterns
from parity.compare.replay import aligner
from parity.compare.stages import evaluation, gradients, initial, loss, metrics, randomness, schedule

_GENERAL = (
    *("forward", "loss", "gradient", "data-content", "initial-weights"),
    *("weights", "clipping", "extra-draw", "evaluation"),
)
"""Those that say no more than where to look."""
_OWNERS = {"clipping": "clip", "unscale": "clip", "schedule-cadence": "schedule", "optimizer": "optimizer"}


def _by_operation(operation: Evidence | None, cause: str) -> str | None:
    match operation:
        case patterns.ExtraDraw() if operation.operation.name == "iter(DataLoader)":
            return "loader-generator"
        case patterns.ExtraDraw():
            return "seed-later" if cause == "initial-weights" else "own-generator"
        case patterns.OtherDrawOrder():
            return "draw-order"
        case patterns.CutsTheGradient():
            return "let-the-gradient-through"
        case patterns.DoneTwice():
            return "only-once"
        case patterns.OtherOrder():
            return "same-order"
        case patterns.OtherShapes():
            return "same-shapes"
        case patterns.OneSided() if operation.operation.via and cause != "initial-weights":
            return "library-operation"
        case patterns.OneSided():
            return "extra-operation"
        case patterns.OtherSeeds():
            return "seed-before-building"
        case patterns.OtherWriters() if cause == "initial-weights":
            return "initialiser"
        case patterns.OtherArguments() | patterns.OtherOperand():
            return "same-arguments"
        case patterns.OtherOperation(operations=(mine, theirs)) if mine.source and mine.source == theirs.source:
            return "same-module"
        case patterns.OtherOperation() | patterns.OtherWriters():
            return "same-operation"
    return None


def _by_circumstances(found: Found, topic: str) -> str | None:
    match found.circumstances:
        case OtherEvents(sets_the_epoch=side) if side:
            return "schedule-argument"
        case LoaderSettings(same_sampler=True, rows=[_, *_]) if topic == "data-order":
            return "loader-settings"
        case LoaderSettings(same_sampler=True, seeded=True) if topic == "data-order":
            return "sampler-state"
    return None


def _by_what_agrees(evidence: Evidence) -> str | None:
    """Where the cause's usual fix would ask for what is so already."""
    match evidence:
        case initial.OtherStart(both_load=True) | aligner.LoadsOthers():
            return "keep-what-is-loaded"
        case initial.OtherStart(unloaded=[_, *_]):
            return "same-weights"
        case initial.OtherStart(same_seed=True):
            return "same-seed"
        case gradients.OtherClipping(same_limit=True):
            return "clip-same-tensors"
        case loss.OtherTargets():
            return "targets"
        case gradients.OtherGradients():
            return "backward"
        case randomness.OtherState(reason="seeded again"):
            return "seed-once"
        case schedule.OtherRate(cadence=schedule.Cadence(steps=steps, updates=done)) if steps == done + 1:
            return None if evidence.cadence and evidence.cadence.once_for_each else "schedule-order"
        case evaluation.OtherPredictions(same_batches=True):
            return "evaluated-model"
        case evaluation.OtherPredictions():
            return "evaluation-batches"
        case evaluation.EvaluatesAlone():
            return "evaluation-moments"
        case _ if evidence.cause == "nondeterminism":
            return "deterministic"
        case metrics.Reported():
            return "metric"
    return None


def refine(found: Found, topic: str) -> str:
    located = _by_operation(found.operation, found.cause) if topic in _GENERAL else None
    return located or _by_circumstances(found, topic) or _by_what_agrees(found.evidence) or topic


def owner(found: Found, topic: str) -> str:
    """The layer whose user makes the change: a framework's own setting is no use to a script that goes round it."""
    framework = found.evidence.side.framework if found.evidence.side else "torch"
    has_settings = framework == "trainer" or (framework == "lightning" and topic != "optimizer")
    own = _OWNERS.get(topic, "optimizer" if framework == "trainer" and topic == "learning-rate" else None)
    return "torch" if has_settings and own in found.own else framework
