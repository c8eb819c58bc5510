"""The stages, in order. The engine, the report's grid and the manual's table all come from here."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any

from parity.compare.context import Context
from parity.compare.evidence import Evidence
from parity.compare.pairing.micro import MicroPair
from parity.compare.pairing.pair import Pair
from parity.compare.stages import (
    accumulation,
    data,
    dealt,
    edits,
    evaluation,
    forward,
    gradients,
    inference,
    initial,
    leftovers,
    length,
    loss,
    metrics,
    modes,
    optimizer,
    overflow,
    preparation,
    randomness,
    saved,
    schedule,
    scored,
    state,
    steps,
    topology,
    trainable,
)
from parity.compare.stages.resuming import position, stepping, streams, weights
from parity.trace.schema import Micro


class When(Enum):
    START = "before training"
    UPDATE = "in each update"
    BETWEEN = "after each update"
    INFERENCE = "with --inference"
    PARTED = "when one run ends"
    EXIT = "at exit"


class On(Enum):
    """What a check is given: the `Context`, or for each rank a `Pair`, or a `MicroPair` for each micro-batch."""

    RUNS = "whole runs"
    RANK = "each rank"
    MICRO = "each micro-batch"


class Replay(Enum):
    """How replay keeps a difference here from reaching the stages after it."""

    NOTHING = ""
    GIVEN = "B is given A's"
    RESTORED = "B's is recorded, then replaced by A's"
    ALONE = "judged as each run goes by itself"


class By(Flag):
    """The closeness that a stage goes with."""

    BITS = auto()
    """Exact, or the user's tolerance."""
    FLOOR = auto()
    ANY = BITS | FLOOR
    JOIN = auto()
    """Only where one run resumes the other. Once anything is found there, no other stage is judged."""


@dataclass(frozen=True)
class Stage:
    name: str
    checks: tuple[Callable[[Any], Evidence | None], ...]
    """The first that objects, on any rank, speaks for the stage."""
    reads: str
    """The fields of the trace's records that it answers for."""
    causes: tuple[str, ...] = ()
    """The causes that belong here. A check may also name another stage's, when that explains what it sees."""
    when: When = When.UPDATE
    on: On = On.RANK
    replay: Replay = Replay.NOTHING
    by: By = By.BITS
    agrees: tuple[str, ...] = ()
    """What a later finding may say is the same, once this stage is passed."""
    grid: tuple[str, Callable[[Pair], bool]] | None = None
    """Its row in the report's grid, and whether an update has other bits there."""

    # These matter when the engine goes on past the first cause.
    depends: tuple[str, ...] = ()
    """It cannot be judged where one of these stages differs in the same update or micro-batch..."""
    unless: Callable[[MicroPair], bool] | None = None
    """...unless this holds on every rank."""
    unchecked: str | None = None
    """What the result then lists as not checked."""
    follows: tuple[str, ...] = ()
    """Once one of these causes is found, a difference here is its consequence for the rest of the run."""
    by_epoch: bool = False
    """Whether epochs of other lengths make it differ."""


def _any_micro(differs: Callable[[Micro, Micro], bool]) -> Callable[[Pair], bool]:
    return lambda pair: any(map(differs, pair.a.update.micro, pair.b.update.micro))


def _other_losses(pair: Pair) -> bool:
    mine, theirs = ([micro.loss.digest for micro in side.update.micro] for side in pair.sides)
    return mine != theirs


def _whole(
    name: str,
    check: Callable[[Context], Evidence | None],
    reads: str,
    causes: tuple[str, ...] = (),
    depends: tuple[str, ...] = (),
    follows: tuple[str, ...] = (),
) -> Stage:
    """A stage of --equivalent, which takes each update whole."""
    return Stage(name, (check,), reads, causes, on=On.RUNS, by=By.FLOOR, depends=depends, follows=follows)


def _resumed(name: str, check: Callable[[Any], Evidence | None], reads: str, on: On = On.RANK) -> Stage:
    return Stage(name, (check,), reads, on=on, by=By.JOIN, follows=("topology",))


ANY_CAUSE = "any"
_INPUTS = ("batch", "edits", "mode", "precision")
_FORWARD = (*_INPUTS, "random state", "model inputs", "forward")

_DEALT = ("trained tensors", "dealing", "replicas", "given weights")
_STEP_CAUSES = ("trainable", "accumulation", "learning-rate", "optimizer")

STAGES = (
    Stage("fresh start", (leftovers.leftovers,), "leftovers", ("leftover-files",), When.START, On.RUNS, by=By.ANY),
    Stage("ranks", (topology.world,), "rank world setup", ("topology",), When.START, On.RUNS),
    Stage("shards", (topology.shards,), "tensors"),
    _resumed("resumed weights", weights.restored, "tensors"),
    _resumed("resumed copies", weights.copies, "tensors"),
    _resumed("resumed state", stepping.state, "state"),
    _resumed("resumed schedule", stepping.rate, "optimizer"),
    _resumed("resumed settings", stepping.settings, "optimizer"),
    _resumed("resumed loss scale", stepping.loss_scale, "loss"),
    _resumed("resumed streams", streams.streams, "rng drawn", On.MICRO),
    _resumed("resumed position", position.position, "batches", On.MICRO),
    Stage("group", (topology.independent_processes,), "setup", replay=Replay.ALONE),
    Stage("architecture", (initial.architecture, initial.not_another_draw), "tensors unlike", by=By.ANY),
    Stage(
        "starting weights",
        (initial.starting_values,),
        "tensors",
        ("initial-weights",),
        replay=Replay.GIVEN,
        agrees=("weights",),
    ),
    Stage("trained tensors", (trainable.trainable,), "optimizer", ("trainable",), by=By.ANY),
    Stage("window", (accumulation.window,), "micro", ("accumulation",), by_epoch=True),
    Stage("preparation", (preparation.substitution, preparation.preparation), "batches swapped", on=On.MICRO),
    Stage(
        "batch",
        (data.batch,),
        "batches inputs",
        ("data-order", "data-content"),
        on=On.MICRO,
        replay=Replay.GIVEN,
        agrees=("batches",),
        grid=("batch", _any_micro(data.other_bits)),
    ),
    Stage("edits", (edits.between_updates,), "edited", on=On.MICRO),
    Stage(
        "mode", (modes.train_mode,), "modes", ("train-mode",), on=On.MICRO, grid=("mode", _any_micro(modes.other_bits))
    ),
    Stage("precision", (modes.precision,), "autocast", ("precision",), on=On.MICRO, agrees=("modes",)),
    Stage(
        "random state",
        (randomness.random_state,),
        "seeds drawn rng",
        ("rng",),
        on=On.MICRO,
        replay=Replay.GIVEN,
        agrees=("random state",),
        grid=("random state", _any_micro(lambda a, b: a.rng != b.rng)),
        depends=_INPUTS,
    ),
    Stage("model inputs", (data.model_inputs,), "inputs chain", on=On.MICRO, depends=("random state",)),
    Stage(
        "forward",
        (forward.outputs,),
        "calls outputs last lasts sketch",
        ("forward",),
        on=On.MICRO,
        replay=Replay.RESTORED,
        grid=("forward", _any_micro(lambda a, b: a.last != b.last)),
        depends=_FORWARD[:-1],
        unchecked="the model's own code, at updates where its inputs, modes or precision differ",
    ),
    Stage(
        "loss",
        (loss.loss,),
        "loss outputs_restored",
        ("loss",),
        on=On.MICRO,
        agrees=("outputs", "losses"),
        grid=("loss", _other_losses),
        depends=("window", *_FORWARD),
        unless=loss.given_the_same_outputs,
    ),
    Stage("later micro-batches", (overflow.past_the_limit,), "later", depends=("window", *_FORWARD, "loss")),
    Stage("zeroing", (accumulation.zeroing,), "kept"),
    Stage("averaging", (gradients.averaging,), "gradients", ("gradient-sync",), replay=Replay.ALONE),
    Stage(
        "backward",
        (gradients.backward,),
        "gradients raw",
        ("gradient",),
        replay=Replay.RESTORED,
        grid=("gradients", lambda pair: not pair.same_gradients),
        depends=("window", *_FORWARD, "loss", "later micro-batches", "zeroing"),
        unchecked="the backward pass, at updates where an earlier stage differs",
        follows=("gradient-sync",),
    ),
    Stage(
        "clipping",
        (gradients.clipping,),
        "gradients raw_restored",
        ("clipping",),
        replay=Replay.RESTORED,
        agrees=("gradients",),
        depends=("trained tensors",),
    ),
    _whole("dealing", dealt.dealing, "batches swapped"),
    _whole("dropout", dealt.dropout, "modes", ("dropout",)),
    _whole("replicas", dealt.replicas, "gradients"),
    _whole("given weights", scored.given_weights, "edited"),
    _whole("scored forward", scored.forward, "outputs", depends=_DEALT),
    _whole("scored loss", scored.loss, "loss", depends=(*_DEALT, "scored forward")),
    _whole(
        "scored backward",
        scored.backward,
        "gradients kept",
        depends=(*_DEALT, "scored forward", "scored loss"),
        follows=("forward", "loss"),
    ),
    _whole("scored clipping", scored.clipping, "gradients", depends=("trained tensors", "replicas")),
    Stage(
        "learning rate",
        (schedule.learning_rate,),
        "optimizer",
        ("learning-rate",),
        grid=("learning rate", lambda pair: set(pair.a.optimizer.lr) != set(pair.b.optimizer.lr)),
        by=By.ANY,
        by_epoch=True,
    ),
    Stage("settings", (optimizer.settings,), "optimizer", ("optimizer",), by=By.ANY),
    Stage("optimizer state", (state.before_the_step,), "state", ("optimizer-state",), follows=_STEP_CAUSES),
    Stage(
        "step",
        (optimizer.weights, steps.step),
        "weights skipped unusual",
        replay=Replay.RESTORED,
        grid=("weights", lambda pair: pair.a.update.weights.digest != pair.b.update.weights.digest),
        depends=("trained tensors", "learning rate"),
        follows=("optimizer-state",),
    ),
    Stage(
        "buffers",
        (forward.buffers,),
        "buffers",
        replay=Replay.RESTORED,
        follows=(*evaluation.FORWARD_CAUSES, "accumulation"),
    ),
    _whole(
        "scored step", scored.step, "weights skipped", depends=("trained tensors", "learning rate", "given weights")
    ),
    _whole("scored buffers", scored.buffers, "buffers", follows=(*evaluation.FORWARD_CAUSES, "data-order")),
    Stage(
        "evaluation", (evaluation.evaluation,), "evaluation", ("evaluation", "weight-average"), When.BETWEEN, On.RUNS
    ),
    Stage(
        "saved files",
        (saved.at_the_same_update,),
        "saved",
        ("saved-weights",),
        When.BETWEEN,
        On.RUNS,
        follows=(ANY_CAUSE,),
    ),
    Stage("predictions", (inference.inference,), "evaluation", when=When.INFERENCE),
    Stage("length", (length.run_length,), "update", ("run-length",), When.PARTED, On.RUNS, by=By.ANY),
    Stage(
        "final state",
        (edits.at_exit, state.at_exit, overflow.unused_passes),
        "end",
        when=When.EXIT,
        follows=(ANY_CAUSE,),
    ),
    Stage(
        "the rest",
        (evaluation.before_training, evaluation.on_other_threads, saved.left_behind),
        "evaluation saved end",
        when=When.EXIT,
        on=On.RUNS,
        follows=(ANY_CAUSE,),
    ),
    Stage("metrics", (metrics.metrics,), "metrics", when=When.EXIT, on=On.RUNS, follows=(ANY_CAUSE,)),
)
GRID = dict(stage.grid for stage in STAGES if stage.grid)


def agreed_before(cause: str) -> list[str]:
    """What is known to be the same in an update whose first difference has this cause."""
    place = next(place for place, stage in enumerate(STAGES) if cause in stage.causes)
    return [word for stage in STAGES[:place] for word in stage.agrees]
