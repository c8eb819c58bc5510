"""The stages, in order. Every mode, the report's grid and the manual's table come from here.

A portable baseline stores its tolerances by the names of the stages, so a stage is never renamed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from parity.compare.evidence import Detector, Evidence
from parity.compare.pairs import MicroPair, Pair
from parity.compare.stages import (
    accumulation,
    batches,
    dtypes,
    evaluation,
    forward,
    gradients,
    loss,
    metrics,
    optimizer,
    position,
    preparation,
    randomness,
    saved,
    schedule,
    shape,
    step_size,
    waiting,
    weights,
)
from parity.trace.schema import Micro


class When(Enum):
    START = "before training"
    UPDATE = "in each update"
    BETWEEN = "after each update"
    PARTED = "when one run ends"
    EXIT = "at exit"


class On(Enum):
    """What a check is given."""

    RUNS = "the `Context`"
    RANK = "a `Pair` for each rank"
    MICRO = "a `MicroPair` for each micro-batch"
    WHOLE = "a `GlobalUpdate`"


@dataclass(frozen=True)
class Checks:
    """How one pairing judges a stage."""

    detectors: tuple[Detector[Any], ...]
    """The first that objects, on any rank, speaks for the stage."""
    on: On = On.RANK
    when: When = When.UPDATE

    # These matter when the engine goes on past the first cause.
    depends: tuple[str, ...] = ()
    """It cannot be judged where one of these stages differs in the same update or micro-batch..."""
    unless: Callable[[MicroPair], bool] | None = None
    """...unless this holds on every rank."""
    unchecked: str | None = None
    """What the result then lists as not checked."""
    follows: tuple[str, ...] = ()
    """Once one of these causes is found, a difference here is its consequence for the rest of the run."""


def check(*detectors: Detector[Any], **how: Any) -> Checks:
    return Checks(detectors, **how)


@dataclass(frozen=True)
class Stage:
    """One link in the chain of an update, with its checks for each way of pairing two runs."""

    name: str
    reads: str
    """The fields of the trace's records that it answers for."""
    plain: Checks | None = None
    """Rank with rank."""
    replayed: Checks | None = None
    """In place of those, where the second run follows a tape."""
    whole: Checks | None = None
    """Global batch with global batch, if the plain ones will not do."""
    resumed: Checks | None = None
    """Where a resumed run takes up the whole one..."""
    resharded: Checks | None = None
    """...and where it does so on another layout."""
    drifted: Checks | None = None
    """Where rounding may have taken two runs anywhere, and only their dtypes can be compared."""
    agrees: tuple[str, ...] = ()
    """What a later finding may say is the same, once this stage is passed."""
    grid: tuple[str, Callable[[Pair], bool]] | None = None
    """Its row in the report's grid, and whether an update has other bits there."""
    by_epoch: bool = False
    """Whether epochs of other lengths make it differ."""


def _any_micro(differs: Callable[[Micro, Micro], bool]) -> Callable[[Pair], bool]:
    return lambda pair: any(map(differs, pair.a.update.micro, pair.b.update.micro))


ANY_CAUSE = "any"
"""For `follows`: every cause, and every allowed difference that reaches other stages."""
ANY_FINDING = "found"
OF_A_FORWARD_PASS = ("batches", "modes", "random state", "outputs")
"""What cannot be said to agree where no call of a model was seen."""

_INPUTS = ("batch", "edits", "mode", "precision")
_FORWARD = (*_INPUTS, "random state", "model inputs", "forward")
_GIVEN = ("trained tensors", "batch", "averaging", "edits")
_STEP_CAUSES = ("trainable", "accumulation", "learning-rate", "optimizer")
_AT_START = check(on=On.RUNS, when=When.START)
_AT_EXIT = check(on=On.RUNS, when=When.EXIT, follows=(ANY_CAUSE,))
_KEPT_ASIDE = check(on=On.RUNS, follows=(ANY_FINDING, "optimizer-state"))
_OF_THE_WEIGHTS = (ANY_FINDING, "weight-average")
"""For what comes of the weights alone. A tape puts those back, whatever else is allowed to differ."""


def _like(checks: Checks, *detectors: Detector[Any]) -> Checks:
    return replace(checks, detectors=detectors)


def _unless_allowed(stage: str, detector: Detector[Pair], *causes: str) -> Detector[Pair]:
    """For one detector of a stage, where only that one is reached by these causes."""

    def check(pair: Pair) -> Evidence | None:
        if pair.context.spreading.isdisjoint(causes):
            return detector(pair)
        pair.context.unjudged[stage] = None
        return None

    return check


_TABLE = (
    Stage("fresh start", "leftovers", _like(_AT_START, shape.leftovers)),
    Stage("ranks", "rank world setup", _like(_AT_START, shape.world)),
    Stage("shards", "tensors", check(shape.shards)),
    Stage("group", "setup", check(shape.independent_processes), replayed=check()),
    Stage("architecture", "tensors unlike", check(weights.architecture, weights.not_another_draw)),
    Stage(
        "starting weights",
        "tensors",
        check(weights.starting_values),
        resumed=check(weights.restored),
        resharded=_like(_AT_START, weights.restored_on_another_layout),
        drifted=check(dtypes.of_tensors),
        agrees=("weights",),
    ),
    Stage(
        "copies",
        "tensors",
        replayed=_like(_KEPT_ASIDE, weights.replayed_copies, forward.unsaved_buffers),
        whole=_like(_KEPT_ASIDE, weights.replayed_copies, forward.whole_unsaved_buffers),
        resumed=check(weights.restored_copies),
    ),
    Stage("trained tensors", "optimizer", check(weights.trainable)),
    Stage("window", "micro", check(accumulation.window), by_epoch=True),
    Stage(
        "preparation", "batches swapped", replayed=check(preparation.substitution, preparation.preparation, on=On.MICRO)
    ),
    Stage(
        "batch",
        "batches inputs",
        check(batches.batch, on=On.MICRO),
        whole=check(preparation.resharding, on=On.WHOLE),
        resumed=check(position.position, on=On.MICRO),
        resharded=_like(_AT_START, position.position_on_another_layout),
        agrees=("batches",),
        grid=("batch", _any_micro(batches.other_bits)),
    ),
    Stage(
        "edits", "edited", check(weights.edits, on=On.MICRO), whole=check(weights.edits_of_given_weights, on=On.WHOLE)
    ),
    Stage("mode", "modes", check(forward.train_mode, on=On.MICRO), grid=("mode", _any_micro(forward.other_modes))),
    Stage(
        "precision",
        "autocast halves",
        check(forward.precision, lambda micro: dtypes.asked_for(micro.pair), on=On.MICRO),
        resumed=check(loss.restored_scale),
        drifted=check(forward.precision, dtypes.of_a_pass, on=On.MICRO),
        agrees=("modes",),
    ),
    Stage(
        "random state",
        "seeds drawn rng",
        check(randomness.random_state, on=On.MICRO, depends=_INPUTS),
        resumed=check(randomness.restored, on=On.MICRO),
        agrees=("random state",),
        grid=("random state", _any_micro(lambda a, b: a.rng != b.rng)),
    ),
    Stage("model inputs", "inputs chain", check(batches.model_inputs, on=On.MICRO, depends=("random state",))),
    Stage(
        "forward",
        "calls outputs last lasts sketch",
        check(
            forward.outputs,
            on=On.MICRO,
            depends=_FORWARD[:-1],
            unchecked="the model's own code, at updates where its inputs, modes or precision differ",
        ),
        whole=check(forward.whole_outputs, on=On.WHOLE, depends=_GIVEN),
        grid=("forward", _any_micro(lambda a, b: a.last != b.last)),
    ),
    Stage(
        "loss",
        "loss outputs_restored",
        check(loss.scale, loss.loss, on=On.MICRO, depends=("window", *_FORWARD), unless=loss.given_the_same_outputs),
        whole=check(loss.whole_loss, on=On.WHOLE, depends=(*_GIVEN, "forward")),
        agrees=("outputs", "losses"),
        grid=("loss", lambda pair: not pair.same_losses),
    ),
    Stage("later micro-batches", "later", check(accumulation.past_the_limit, depends=("window", *_FORWARD, "loss"))),
    Stage("zeroing", "kept", check(accumulation.zeroing)),
    Stage(
        "averaging",
        "gradients",
        check(gradients.averaging),
        replayed=check(),
        whole=check(gradients.whole_averaging, on=On.WHOLE),
    ),
    Stage(
        "backward",
        "gradients raw",
        check(
            gradients.backward,
            depends=("window", *_FORWARD, "loss", "later micro-batches", "zeroing"),
            unchecked="the backward pass, at updates where an earlier stage differs",
            follows=("gradient-sync",),
        ),
        whole=check(
            accumulation.whole_zeroing,
            gradients.whole_backward,
            on=On.WHOLE,
            depends=(*_GIVEN, "forward", "loss"),
            follows=("forward", "loss"),
        ),
        grid=("gradients", lambda pair: not pair.same_gradients),
    ),
    Stage(
        "clipping",
        "gradients raw_restored",
        replayed=check(gradients.clipping, depends=("trained tensors",)),
        whole=check(gradients.whole_clipping, on=On.WHOLE, depends=("trained tensors", "averaging")),
        agrees=("gradients",),
    ),
    Stage("dropout", "modes", whole=check(randomness.dropout, on=On.WHOLE)),
    Stage(
        "learning rate",
        "optimizer",
        check(schedule.learning_rate),
        resumed=check(schedule.restored),
        grid=("learning rate", lambda pair: set(pair.a.optimizer.lr) != set(pair.b.optimizer.lr)),
        by_epoch=True,
    ),
    Stage(
        "settings",
        "optimizer",
        check(optimizer.settings, waiting.in_waiting),
        resumed=check(optimizer.restored_settings),
    ),
    Stage(
        "optimizer state",
        "state",
        check(optimizer.state, follows=_STEP_CAUSES),
        resumed=check(optimizer.restored_state),
        resharded=_like(_AT_START, optimizer.restored_state_on_another_layout),
    ),
    Stage(
        "step",
        "weights skipped unread unusual",
        check(
            optimizer.step,
            step_size.step_size,
            depends=("trained tensors", "learning rate"),
            follows=("optimizer-state",),
        ),
        whole=check(optimizer.whole_step, on=On.WHOLE, depends=("trained tensors", "learning rate", "edits")),
        grid=("weights", lambda pair: pair.a.update.weights.digest != pair.b.update.weights.digest),
    ),
    Stage(
        "buffers",
        "buffers",
        check(forward.buffers, follows=(*evaluation.FORWARD_CAUSES, "accumulation")),
        whole=check(forward.buffers, on=On.WHOLE, follows=(*evaluation.FORWARD_CAUSES, "data-order")),
    ),
    Stage("finite", "weights loss", check(shape.finite)),
    Stage(
        "evaluation",
        "evaluation",
        check(evaluation.evaluation, on=On.RUNS, when=When.BETWEEN),
        replayed=check(evaluation.replayed_evaluation, on=On.RUNS, when=When.BETWEEN),
        drifted=check(dtypes.of_an_evaluation, when=When.BETWEEN),
        whole=check(evaluation.whole_evaluation, on=On.RUNS, when=When.BETWEEN, follows=("weight-average",)),
    ),
    Stage(
        "saved files",
        "saved",
        check(saved.at_the_same_update, on=On.RUNS, when=When.BETWEEN, follows=_OF_THE_WEIGHTS),
        drifted=check(dtypes.of_saved_files, when=When.BETWEEN),
    ),
    Stage("length", "update", check(shape.length, on=On.RUNS, when=When.PARTED)),
    Stage("predictions", "evaluation", check(evaluation.inference, when=When.EXIT)),
    Stage(
        "final state",
        "end",
        check(
            weights.at_exit,
            weights.copies_at_exit,
            dtypes.asked_for,
            _unless_allowed("final state", optimizer.state_at_exit, "optimizer", "optimizer-state"),
            _unless_allowed("final state", accumulation.unused_passes, *evaluation.FORWARD_CAUSES, "loss"),
            when=When.EXIT,
            follows=_OF_THE_WEIGHTS,
        ),
        drifted=check(dtypes.of_tensors, when=When.EXIT),
    ),
    Stage(
        "the rest",
        "evaluation saved end",
        # Which checkpoint is the best one depends on the evaluation.
        replace(
            _like(_AT_EXIT, evaluation.before_training, evaluation.on_other_threads, saved.left_behind),
            follows=(*_OF_THE_WEIGHTS, *evaluation.FORWARD_CAUSES, "loss"),
        ),
    ),
    Stage("metrics", "metrics", _like(_AT_EXIT, metrics.metrics)),
)
STAGES = {stage.name: stage for stage in _TABLE}
GRID = dict(stage.grid for stage in _TABLE if stage.grid)
