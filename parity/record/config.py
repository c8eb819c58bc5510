"""What the launcher tells the recorder. It is read in every Python process of a command, before torch is imported."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ShadowConfig:
    """The tree that takes an isolated start's writes, where the system has no overlay mounts."""

    root: str
    """Stands for /."""
    real: list[str]
    """Folders in which writes are real."""
    covered: list[str]
    """Folders inside those in which they are not."""


@dataclass(frozen=True)
class FilesConfig:
    """How a start's use of files is watched."""

    journal: str
    """The folder in which each process lists what it wrote and read."""
    scratch: str
    """A folder that goes when the start ends."""
    ignored: list[str]
    """Folders that are Parity's."""
    shared: list[str]
    """What one start may leave for the next."""
    earlier: dict[str, int]
    """Files that earlier starts wrote, each with the time of its last change."""
    isolated: bool = False
    """Its writes go to a view that is thrown away."""
    shadow: ShadowConfig | None = None
    """Set if that view is a copy."""
    inside: str | None = None
    """If it is an overlay: a folder that exists only there."""
    repository: str | None = None
    """Its root, under --rev and bisection."""


@dataclass(frozen=True)
class Perturbation:
    """A slight change of all that is taken from a tape, which shows what rounding alone does."""

    seed: int
    """Runs with one seed are changed alike, on any layout."""
    size: float
    """The largest relative change of a value."""


@dataclass(frozen=True)
class TapeConfig:
    """A run that writes a tape, or follows one."""

    folder: str
    """Holds real weights and batches."""
    max_bytes: int = 0
    """For the run that writes it: it stops when the tape is this large."""
    plan: str | None = None
    """For a run that follows it: the file of each rank's `RankPlan`."""
    perturbation: Perturbation | None = None
    """For a run that follows it under --equivalent."""
    steps: bool = True
    """For the run that writes it: whether each update's gradients and weights go onto it too."""
    begin_after: int = 0
    """Updates that are made untouched first, and left out of the tape and the trace."""


@dataclass(frozen=True)
class OperationsConfig:
    """Asks for single operations, to find the line at which two runs part."""

    folder: str
    """Where they are written."""
    updates: list[int]
    """The updates in question."""
    nodes: bool = False
    """Also each of autograd's nodes, to find one that does not repeat."""


@dataclass(frozen=True)
class ValuesConfig:
    """Asks for each call's outputs by example, and for the values of some calls."""

    folder: str = ""
    """Where they are written."""
    widen: str | None = None
    """For a script that only predicts: whether weights are widened "at use" or "in place"."""
    weights_as: str | None = None
    """A type to round the weights to first, as the other side's were."""
    calls: list[int] = field(default_factory=list)
    """Those whose values are followed."""
    example: int | None = None
    """The one in each of those whose tokens are followed, from `position` on. By default all are."""
    position: int = 0
    tokens: int = 64
    """How many at most, in each call."""
    update: int | None = None
    """In training: the update whose calls count. They are followed through the loss and the backward pass."""


@dataclass(frozen=True)
class NotFiniteConfig:
    """Asks for the operator at which a NaN or an infinity begins."""

    folder: str
    """Where it is written."""
    first: int
    """The first update to watch."""


@dataclass(frozen=True)
class Turns:
    """A timed side's place in a relay. Each is a named pipe, less its rank."""

    wait: str
    """Where it waits for its turn."""
    wake: str
    """Where it wakes the next side."""


@dataclass(frozen=True)
class TimingConfig:
    """Loads the stopwatch. The recorder is loaded too only if there is a `trace`."""

    folder: str
    """Where each rank's timings are written."""
    turns: Turns | None = None
    """None to run straight through."""
    stop_after: int | None = None
    """End the script from outside after this many updates."""


@dataclass(frozen=True)
class RecordConfig:
    max_steps: int | None = None
    """End the script from outside after this many updates."""
    finish: bool = False
    """At `max_steps`, end only the training, and let the script go on."""
    inference: bool = False
    """The script only predicts, and `max_steps` counts calls of a model."""
    deterministic: bool = False
    """Turn on torch's deterministic algorithms."""
    seed: int | None = None
    """For a trial: seeds Python's, NumPy's and torch's global streams before the script can."""
    optimizer_settings: dict[str, Any] = field(default_factory=dict)
    """For a trial: put into every parameter group before each step."""
    every: int | None = None
    """Read weights and gradients only at updates so far apart."""
    transparent: bool = False
    """The script must run even if it cannot be recorded."""
    rerun: bool = False
    """This start is Parity's own, made for evidence."""
    layers_at: int | None = None
    """The update at which each layer's output is described."""
    like_format: int | None = None
    """The format of the baseline that the trace will be held against."""
    scheme: str | None = None
    """How digests are taken. By default that depends on where the model is."""
    perturb_start: int | None = None
    """For a portable baseline: which of several slight changes is made to the starting weights."""
    for_replay: bool = False
    """Also record what a replay plan is made from."""
    measures: str | None = None
    """For --equivalent: the folder for what is measured of each tensor."""
    widen: str | None = None
    """Run every float as float64. Random numbers are drawn in the type that this names: float32 or float64."""
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By rank and number, the plain tensors that are slices of a whole: the dimension, its size, and the spans held."""
    tape: TapeConfig | None = None
    """For --replay, --allow and --equivalent."""
    operations: OperationsConfig | None = None
    """For a rerun that locates a finding."""
    values: ValuesConfig | None = None
    """For two implementations of a model."""
    not_finite: NotFiniteConfig | None = None
    """For a rerun of a side that reaches NaN or infinity."""
    timing: TimingConfig | None = None
    """For `parity bench`."""

    # The launcher fills in the rest.

    trace: str = ""
    """The trace's folder."""
    pulse: str = ""
    """The folder in which each process tells how far it has got."""
    hold: bool = False
    """Wait at exit to be killed, so that a wrapper cannot go on to publish what a rerun has saved."""
    files: FilesConfig | None = None
    """None if files are not watched."""
    libraries: str = ""
    """The folder of xxhash's builds, for an environment that has none."""
    installer: list[str] = field(default_factory=list)
    """The command that adds a build to it."""

    @property
    def ray(self) -> Path:
        """The folder in which Ray's workers are asked to end their traces."""
        return Path(self.pulse).with_name("ray")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> RecordConfig:
        config: RecordConfig = _build(RecordConfig, json.loads(text))
        return config


def _build(kind: Any, values: dict[str, Any]) -> Any:
    """By the annotations' text, since Python 3.9 cannot evaluate `X | None`."""
    for name, value in values.items():
        inner = globals().get(kind.__annotations__[name].partition(" |")[0])
        if inner and value is not None:
            values[name] = _build(inner, value)
    return kind(**values)
