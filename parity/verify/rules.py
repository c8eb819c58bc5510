"""How two runs are to be compared."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import tyro

from parity.cli import OutputOptions
from parity.compare.allowances import Allowance
from parity.compare.sketches import Tolerance
from parity.errors import UsageError
from parity.record.config import RecordConfig


@dataclass(frozen=True)
class ReplayOptions:
    """Tell seeds and rounding from real differences."""

    replay: bool = False
    """Give the second run the first one's weights, batches and random state, and list every other difference."""
    replay_updates: int | None = None
    """Replay at most this many updates. Default: 200."""
    replay_size: float | None = None
    """Keep the tape under this many GB. Default: 8."""
    keep_tape: bool = False
    """Keep the tape, which holds real data and weights, in the run folder."""
    equivalent: bool = False
    """Ask whether it is the same training on other ranks, accumulation, sharding, kernels or precision."""
    allow: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """CAUSE[:SUBJECT], a difference that you intend. It is taken out, and all else is checked. Repeatable."""

    @property
    def allowances(self) -> list[Allowance]:
        return list(map(Allowance.parse, dict.fromkeys(self.allow)))

    @property
    def taped(self) -> str | None:
        """The option that asks for a tape."""
        flags = [f"--{name}" for name in ("equivalent", "replay") if getattr(self, name)]
        return next(iter(flags + [f"--allow {each}" for each in self.allowances if each.needs_a_tape]), None)

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.replay_updates, self.replay_size) if bound is not None]
        if not self.taped and (bounds or self.keep_tape):
            raise UsageError("--replay-updates, --replay-size and --keep-tape need --replay or --equivalent.")
        if not self.equivalent and any(each.cause == "dropout" for each in self.allowances):
            raise UsageError("--allow dropout is for --equivalent. Without it, another rate shows as forward.")
        if not all(0 < bound < 1e9 for bound in bounds):
            raise UsageError("--replay-updates and --replay-size must be above 0.")


@dataclass(frozen=True)
class AllowOptions:
    """For a run that is stored."""

    allow: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """evaluation, weight-average, saved-weights[:FILE] or run-length: a difference that you intend. Repeatable."""

    def untaped(self) -> ReplayOptions:
        options = ReplayOptions(allow=self.allow)
        if options.taped:
            raise UsageError(
                f"{options.taped} cannot be isolated here: that takes both runs' real weights and gradients, "
                "and a trace holds none. Use parity diff, with --rev for another commit."
            )
        return options


@dataclass(frozen=True)
class ScriptOptions:
    """For your own commands."""

    finish: bool = False
    """With --max-steps or --equivalent: end only the training, and let the script go on to evaluate, save and load."""
    inference: bool = False
    """The script only predicts: compare its outputs. --max-steps then counts calls of a model."""
    shared: Annotated[tuple[Path, ...], tyro.conf.UseAppendAction] = ()
    """A file or folder that one start may leave for the next, such as a cache that you trust. Repeatable."""
    deterministic: bool = False
    """Turn on torch's deterministic algorithms in the script, and those of cuBLAS and FlashAttention."""


@dataclass(frozen=True)
class StartOptions(ScriptOptions):
    """For your own commands."""

    no_reruns: bool = False
    """Start each command only once, even where a second start would tell noise from a real difference."""


@dataclass(frozen=True)
class EveryOptions:
    """For a recorder that costs less."""

    every: int | None = None
    """Read weights and gradients only at the first update and every Nth, and the weights again at exit."""


@dataclass(frozen=True)
class Rules:
    timeout: float = OutputOptions.timeout
    tolerance: Tolerance = field(default_factory=Tolerance)
    max_steps: int | None = None
    """End each script from outside after this many updates."""
    keep_going: bool = False
    replay: ReplayOptions = field(default_factory=ReplayOptions)
    starts: StartOptions = field(default_factory=StartOptions)
    every: int | None = None
    """As in `EveryOptions`. It is for a side's first plain start alone, and so not in `config`."""

    @property
    def starts_to_pass(self) -> int:
        """For two sides. Equivalence takes a real start and a widened one of each, and replay two of the second."""
        return 4 if self.replay.equivalent else 3 if self.replay.taped else 2

    def sparse(self, config: RecordConfig) -> RecordConfig:
        return replace(config, every=self.every if self.every != 1 else None)

    @property
    def config(self) -> RecordConfig:
        starts = self.starts
        return RecordConfig(
            self.max_steps, finish=starts.finish, inference=starts.inference, deterministic=starts.deterministic
        )

    def __post_init__(self) -> None:
        if self.max_steps is not None and self.max_steps < 1:
            raise UsageError(f"--max-steps must be at least 1, not {self.max_steps}.")
        starts = self.starts
        if self.replay.equivalent and self.tolerance:
            raise UsageError("--equivalent measures what rounding explains, and takes no --rtol or --atol.")
        if self.replay.equivalent and starts.inference:
            if starts.no_reruns or self.replay != ReplayOptions(equivalent=True):
                raise UsageError(
                    "--equivalent --inference reruns each script in float64, and replays nothing: "
                    "it takes no --no-reruns, --allow, --keep-tape or --replay options."
                )
        elif self.replay.taped and (
            starts.no_reruns or (starts.finish and not self.replay.equivalent) or starts.inference
        ):
            raise UsageError(
                f"{self.replay.taped} reruns a training's updates: it takes no --no-reruns, --finish or --inference."
            )

    def check(self) -> None:
        """Once nothing more can come from a baseline."""
        if self.every is not None and self.every < 1:
            raise UsageError(f"--every must be at least 1, not {self.every}.")
        if (self.every or 1) > 1 and (other := self.replay.taped or (self.starts.inference and "--inference")):
            raise UsageError(f"--every is for plain runs of training, and does not go with {other}.")
        if self.starts.finish and ((self.max_steps is None and not self.replay.equivalent) or self.starts.inference):
            raise UsageError("--finish ends training after --max-steps updates: give that too, and no --inference.")
