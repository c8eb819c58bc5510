"""The records of a trace, as types. A field or a kind that is not named here is refused, never passed over."""

import struct
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from parity.trace.format import ENTRY, VERSION, Summary, unspan

Digest = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
Sketch = tuple[float, float, float, float]
"""A norm, then three projections."""
Layout = Annotated[str, Meta(pattern=r"^(\w+\[(\d+(,\d+)*)?\])?$")]
"""A dtype and shape, such as `float32[4,12]`."""
Spans = list[tuple[int, int]]
Value = Any
"""A setting of the user's: a number, a flag, text, None, or a list of those."""

UNCHANGED = "0" * 16
"""The joint digest of tensors that all still have their starting values."""
NO_SKETCH: Sketch = (0.0, 0.0, 0.0, 0.0)


class Strict(Struct, forbid_unknown_fields=True):
    pass


class Line(Strict, tag_field="kind", kw_only=True):
    n: int = 0


class Opening(Line, kw_only=True):
    """A file's first line."""

    format: str = ""
    version: int = VERSION


def _digests(packed: bytes) -> list[int]:
    return list(struct.unpack_from(f"<{len(packed) // 8}Q", packed))


class Manifest(Opening, tag="run"):
    label: str
    command: list[str]
    status: Literal["running", "finished", "halted", "failed"]
    ranks: list[int]
    metrics: int
    failure: str | None = None
    notes: list[str] = []
    blind: list[str] = []
    unseen: list[str] = []
    """What a pass would not cover."""
    leftovers: list[str] = []
    """Files that it read, and that an earlier start wrote."""
    error: str | None = None
    """The class of the exception that ended it."""
    commit: str | None = None
    dirty: bool = False
    max_steps: int | None = None
    finish: bool = False
    inference: bool = False
    deterministic: bool = False
    every: Annotated[int, Meta(ge=2)] | None = None
    """Weights and gradients were read only at updates so far apart."""
    envelope: dict[str, Annotated[list[Annotated[float, Meta(gt=0, lt=1)]], Meta(min_length=1)]] = {}
    """In a portable baseline: by stage, the relative tolerance at each update."""
    widened: bool = False
    """In a portable baseline: whether this is the trace before it again, with every float in float64."""
    not_widened: str | None = None
    """Why no such trace follows this one."""
    noisy: bool = False
    """In a baseline: whether its run does not repeat itself, so that its own hardware gets the envelope too."""
    parts: dict[Annotated[str, Meta(pattern=r"^(\d+|metrics)$")], Annotated[int, Meta(ge=0)]] | None = None
    """In a baseline: how many lines each part has."""


class Start(Opening, tag="start"):
    rank: int
    world: Annotated[int, Meta(ge=1, le=1 << 20)]
    framework: str
    setup: dict[str, Value]
    versions: dict[str, str]
    digests: Literal["xxh3", "folded"] = "xxh3"


class Tensor(Strict):
    """A parameter or buffer, as it was when the run first showed it."""

    name: str
    model: str
    kind: Literal["parameter", "buffer", "cache"]
    layout: Layout
    digest: Digest
    sketch: Sketch
    ties: list[str] = []
    loaded: bool = False
    drawn: bool = False
    """Under replay: whether the global random stream was seen to fill it."""
    shard: str = ""
    """The part that this rank holds, if not all. The layout is the whole's; digests and sketches are the part's."""
    xxh3: Digest | None = None
    """Given where `digest` is of another scheme."""

    @property
    def start(self) -> str:
        """The digest that any two traces can be held to."""
        return self.xxh3 or self.digest


class Packed(Strict):
    tensors: Spans
    packed: bytes

    def __post_init__(self) -> None:
        if len(self.packed) != ENTRY.size * sum(max(0, stop - start) for start, stop in self.tensors):
            raise ValueError("Expected one summary for each tensor")

    def summaries(self) -> dict[int, Summary]:
        entries = ENTRY.iter_unpack(self.packed)
        return {number: (entry[0], entry[1:]) for number, entry in zip(unspan(self.tensors), entries, strict=True)}


class Values(Strict):
    """Many tensors at one moment: jointly, and in `detail` one by one."""

    digest: Digest
    sketch: Sketch
    detail: Packed | None = None
    balanced: tuple[float, float, float, float, float, float] | None = None
    """In a baseline, in place of the detail: see `balance.balanced`."""


class Clip(Strict):
    kind: Literal["norm", "value"]
    limit: float
    before: Digest | None
    norm: float | None
    where: str | None = None


class Gradients(Values, kw_only=True):
    """As the optimizer gets them."""

    probe: Digest | None
    """Of a sample, as backward left them."""
    changed: bool
    clip: Clip | None = None


class Field(Strict, array_like=True):
    """One tensor of a batch, or of a call's arguments or result."""

    name: str
    layout: Layout
    digest: Digest


class LoaderInfo(Strict):
    """What a loader's settings say of a pass over it."""

    where: str | None
    workers: int
    batches: int | None = None
    """Given if its sampler is meant to give each example once, over all ranks."""
    sharded: list[str] = []
    """The classes that give this rank its share, outermost first."""
    padded: int = 0
    settings: dict[str, Value] = {}


class BatchDetail(Strict):
    key: str
    """The pass over a loader, and the place in it."""
    indices: list[int] | None
    examples: bytes
    labels: list[bytes] = []
    """Under replay: each example's digest in each field that has one integer for it."""
    ignored: dict[str, int] = {}
    """By field: how many of its values are -100."""
    opens: LoaderInfo | None = None
    """In a pass's first batch..."""
    spreads: dict[str, tuple[float, float]] = {}
    """...with each field's mean and standard deviation."""
    # What replay met when it swapped this batch in.
    replayed: Literal["copied", "remade"] | None = None
    augmented: bool = False
    prepared: tuple[str, str, str] | None = None
    unmatched: str | None = None
    off_tape: bool = False


class Batch(Strict):
    examples: int
    of: int | None
    fields: list[Field]
    indices: Digest | None = None
    detail: BatchDetail | None = None

    @property
    def key(self) -> str:
        return self.detail.key if self.detail else ""

    @property
    def source(self) -> str:
        """The pass that it comes from."""
        return self.key.partition("-")[0]

    @property
    def place(self) -> int:
        """How many batches that pass had given before it."""
        return int(self.key.partition("-")[2] or 0)

    def sampled(self) -> list[int]:
        return (self.detail and self.detail.indices) or []

    def example_digests(self) -> list[int]:
        return _digests(self.detail.examples) if self.detail else []

    def labels(self) -> list[list[int]]:
        return list(map(_digests, self.detail.labels)) if self.detail else []


class Modes(Strict, rename=lambda name: name.replace("_", " ")):
    """How many dropout and norm layers ran in train mode, and how many did not."""

    dropout_on: int = 0
    dropout_off: int = 0
    norm_on: int = 0
    norm_off: int = 0
    eval: str | bool = False
    """Whether any module was in eval mode, or the first such one's name."""
    rates: list[float] = []


class Layer(Strict, array_like=True):
    name: str
    kind: str
    given: Digest | None
    made: Digest | None
    sketch: Sketch | None


class Layers(Strict):
    forward: list[Layer] = []
    backward: list[Layer] = []


class MicroDetail(Strict):
    rows: int = 0
    examples: bytes = b""
    layers: Layers = field(default_factory=Layers)


class Loss(Strict):
    value: float
    digest: Digest
    function: str | None = None
    target: Digest | None = None
    scale: float | None = None
    """A gradient scaler's. The value is without it, and the digest with it."""


class Swapped(Strict):
    """What the tape met when it swapped a batch that comes from no DataLoader."""

    changed: bool
    labels: bool
    """Whether it was seen where the labels go, so that they were swapped too."""
    unmatched: str | None = None
    prepared: tuple[str, str, str] | None = None


class Micro(Strict):
    """A backward pass, and the forward passes that it came through."""

    loss: Loss
    kept: bool
    """Whether gradients from before were still there."""
    calls: Digest | None = None
    """Of the architectures that were called. None if no forward pass was seen."""
    batches: list[Batch] = []
    inputs: Literal["batch"] | list[Field] = []
    modes: Modes = field(default_factory=Modes)
    autocast: str | None = None
    drawn: dict[str, Digest] = {}
    """The state of each stream that was drawn from between the fetch and the forward pass."""
    rng: dict[str, Digest] = {}
    """The state of each stream that was drawn from during it."""
    outputs: list[Field] = []
    last: tuple[Layout, Digest] | None = None
    """The output of the last layer with weights."""
    lasts: Digest | None = None
    chain: list[str] | None = None
    """With several calls: each one's inputs, then its output."""
    sketch: Sketch = NO_SKETCH
    detail: MicroDetail | None = None
    # Under replay.
    raw: Values | None = None
    outputs_restored: bool = False
    raw_restored: bool = False
    swapped: Swapped | None = None

    def batch_fields(self) -> list[Field]:
        return [each for batch in self.batches for each in batch.fields]

    def input_fields(self) -> list[Field]:
        return self.batches[0].fields if isinstance(self.inputs, str) else self.inputs

    def identity(self) -> list[object]:
        """The same for the same examples, whatever is done to them at random: their indices, or else their content."""
        return [batch.indices or batch.fields for batch in self.batches] or [*self.input_fields()]

    def example_digests(self) -> list[int]:
        """Empty where the trace has only its summary level."""
        if self.batches:
            return [digest for batch in self.batches for digest in batch.example_digests()]
        return _digests(self.detail.examples) if self.detail else []


class Seed(Strict):
    seed: int
    where: str | None = None


class Schedule(Strict):
    kind: str = field(name="class")
    where: str | None = None
    detail: dict[str, Value] = {}
    """Its settings."""


class Step(Strict):
    """An optimizer's rates, and whatever else of it has changed since its last update."""

    number: int
    lr: list[Value]
    schedule_steps: Value = UNSET
    kind: str | UnsetType = field(default=UNSET, name="class")
    where: str | UnsetType | None = UNSET
    of: int | UnsetType = UNSET
    settings: list[dict[str, Value]] | UnsetType = UNSET
    members: list[Spans] | UnsetType = UNSET
    schedule: Schedule | UnsetType | None = UNSET


class Later(Strict):
    """The micro-batches past an update's limit, as one."""

    count: int
    data: Digest
    losses: Digest


class State(Strict):
    """An optimizer's, by slot, such as `exp_avg`."""

    number: int
    slots: dict[str, Values]


class MissedLoad(Strict):
    where: str | None
    keys: int
    matched: int
    missed: int
    first: str
    prefix: str = ""
    in_the_keys: bool = False
    """Whether the prefix is on the state dict's keys, or else on the model's."""


class Event(Strict, array_like=True):
    name: str
    where: str | None
    optimizer: int | None


class UpdateDetail(Strict):
    """Events that only explain a difference. Each text is a line of the user's code, or empty."""

    missed_loads: list[MissedLoad] = []
    clipped_early: str | None = None
    """Gradients were clipped, and another backward pass followed."""
    starved: str | None = None
    """Reentrant checkpointing was given no input with a gradient."""
    compiled: str | None = None
    """The default compiler is in use, with random numbers of its own."""
    leaked: bool = False
    """The gradients that it starts with came from another optimizer's backward pass."""
    events: list[Event] | None = None
    """From the last step to this one, unless they are as in this optimizer's last update."""
    own: list[str] | None = None
    """Those that the script does itself, and not through a framework, with its loads and DDP's calls, when it grows."""
    scaler: dict[str, Value] = {}
    states_taken: list[Digest] = []
    """Of torch's random stream, where the script has read it since the last update."""
    states_set: list[tuple[Digest, str | None]] = []
    """Where it has set it, before the first."""
    copies: bytes = b""
    """At the first update, and after a save: the digests of untrained copies of the trained tensors."""

    def copy_digests(self) -> list[int]:
        return _digests(self.copies)


class Update(Line, tag="update"):
    update: int
    micro: list[Micro]
    gradients: Gradients
    optimizer: Step
    weights: Values
    buffers: Values | None = None
    tensors: list[Tensor] = []
    seeds: list[Seed] = []
    edited: Digest | None = None
    """Of a sample of the weights, if they were changed since the last step."""
    skipped: bool = False
    later: Later | None = None
    state: State | None = None
    """Before this step, if it is the optimizer's first, or follows a save or a load."""
    unread: bool = False
    """Under --every: its gradients, weights and buffers were not read, and what stands for them means nothing."""
    unusual: bool = False
    """Whether the step was made by hand, or inside backward."""
    unlike: list[tuple[int, str, str]] = []
    """Under replay: tensors that start from more than another draw, with a description of each side's."""
    halves: list[str] = []
    """In a portable baseline's widened run: the 16-bit dtypes that the script first asks for here."""
    detail: UpdateDetail = field(default_factory=UpdateDetail)


class EvaluationDetail(Strict):
    batches: list[Batch] = []
    """Under replay."""
    calls: bytes = b""
    """For a script that only predicts: a digest of each call's outputs, and the layers of one call."""
    layers: Layers = field(default_factory=Layers)

    def call_digests(self) -> list[int]:
        return _digests(self.calls)


class Output(Strict):
    """One output of an evaluated model, summed over examples."""

    model: str
    name: str
    python: bool
    scalar: bool
    floating: bool
    rows: int
    elements: int
    sum: Digest
    ties: dict[str, tuple[Digest, Digest]]
    """For each input, and for whole calls: its digest, and that of its rows joined to this output's."""
    keys: Digest = UNCHANGED
    signed: Sketch | None = None
    keyed: Sketch | None = None
    """The same, with each row weighted by its example's key."""


class Evaluation(Line, tag="evaluation"):
    """The forward passes since the last update that no backward pass came through, summed over examples."""

    update: int
    calls: int
    examples: int
    rows: int
    example_sum: Digest
    call_sum: Digest
    models: list[str]
    modes: Modes
    autocast: str | None
    sketch: Sketch
    data: dict[str, Digest]
    inputs: dict[str, Digest]
    outputs: dict[str, Digest]
    scalars: dict[str, Digest]
    last: dict[str, Digest]
    tied: list[Output] = []
    parts: dict[Annotated[str, Meta(pattern="^[^:]*:[^:]*$")], Digest] = {}
    """As `last`, for each model that a called model calls."""
    detail: EvaluationDetail | None = None


class SavedTensor(Strict, array_like=True):
    name: str
    layout: Layout
    digest: Digest
    sketch: Sketch


class Saved(Line, tag="saved"):
    update: int
    file: str
    tensors: list[SavedTensor]
    unread: int
    where: str | None = None
    others: dict[str, Digest] = {}
    """By top-level key: of the numbers and text that it holds."""
    gone: bool = False
    """Whether this says that the file has been removed."""
    passes: int = 0
    """The backward passes that had been made since the last step."""


class Unused(Strict):
    """The backward passes after the last update, as one."""

    count: int
    digest: Digest
    loss: float


class EvaluatedSet(Strict):
    """A data set that was evaluated and never trained on, with counts of its batches."""

    where: str | None
    of: int | None
    padded: int
    batches: int
    with_dropout: int
    with_statistics: int
    by_accelerate: bool = False
    """Whether it was Accelerate that padded it."""


class FirstDraw(Strict):
    """What a training loader, or one of its workers, drew from one generator for the first batch of a pass."""

    where: str | None
    generator: str
    numbers: str
    examples: str
    worker: bool


class EndDetail(Strict):
    first_draws: list[FirstDraw] = []
    missed_loads: list[MissedLoad] = []
    evaluated: list[EvaluatedSet] = []
    copies: list[tuple[int, Digest, Sketch]] = []
    """Tensors that lie near a weight and are otherwise not recorded, each with that weight's number."""
    lookalikes: Digest | None = None
    """Of the ones that lie near none, if the two kinds together have every shape that is trained."""


class End(Line, tag="end"):
    updates: int
    ending: str
    """`finished`, `stopped`, or the name of the exception that ended the script."""
    backward_passes_left: int
    tensors: list[Tensor]
    weights: Values
    versions: dict[str, str]
    blind: list[str]
    cut: bool = False
    """Whether --finish ended its training."""
    states: list[State] = []
    unused: Unused | None = None
    aside: Evaluation | None = None
    """The calls on other threads than the one that trains."""
    halves: list[str] = []
    detail: EndDetail = field(default_factory=EndDetail)


class Metrics(Line, tag="metrics"):
    numbers: dict[str, bool | int | float]
    others: dict[str, tuple[int, Digest]]
    """Text and lists: a count and a digest."""
    detail: dict[str, str] = {}


RankRecord = Start | Update | Evaluation | Saved | End
