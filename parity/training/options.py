"""Options that do not change what is learned."""

from dataclasses import dataclass
from pathlib import Path

from parity.errors import UsageError
from parity.workloads.options import flag


@dataclass(frozen=True)
class SavingOptions:
    """Checkpoints and logs."""

    save_steps: int | None = None
    """Save a checkpoint every N updates. Default: only at the end, and for kgt5 every 5000."""
    max_checkpoints: int | None = None
    """Keep the newest K checkpoints. Default: 5."""
    save_prefix: str | None = None
    """Keep checkpoints under models/PREFIX instead of the run folder."""
    resume: Path | None = None
    """Continue this run folder from its newest whole checkpoint, bit for bit."""
    load_checkpoint: Path | None = None
    """Take weights, optimizer and step count from a checkpoint or a KGT5 .pt file, on any number of ranks."""
    loss_steps: int | None = None
    """Print and log the mean loss every N updates. Default: 500 for kgt5, else 50."""
    tensorboard: bool = False
    """Log to TensorBoard as well as to CSV."""

    def check(self) -> None:
        problems = [
            f"{flag(name)} must be at least 1, not {value}"
            for name in ("save_steps", "max_checkpoints", "loss_steps")
            if (value := getattr(self, name)) is not None and value < 1
        ]
        if self.resume and self.load_checkpoint:
            problems.append("--resume and --load-checkpoint both say where to start; give one")
        if problems:
            raise UsageError("; ".join(problems) + ".")
