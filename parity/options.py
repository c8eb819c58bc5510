"""The options that every command line has."""

import math
from dataclasses import dataclass
from pathlib import Path

from parity.errors import UsageError


@dataclass(frozen=True)
class OutputOptions:
    """Where results go."""

    out: Path | None = None
    """The run folder. It must be new or empty. Default: the next free one under runs/."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else."""
    timeout: float = 900
    """End a run that makes no progress for this many seconds."""

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a number of seconds above 0, not {self.timeout}.")
