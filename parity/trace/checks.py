"""What a run that follows a tape finds of its own values. It lies beside the tape and goes with it."""

from pathlib import Path
from typing import Literal

from parity.trace.plan import checks_folder
from parity.trace.reader import Part
from parity.trace.schema import Opening


class Check(Opening, tag="check"):
    what: Literal["same draws", "other draws", "examples", "copies", "buffers"]
    """The first two tell what the same seeds made of a batch with random fields."""
    update: int
    row: tuple[str, str, str] | None
    """If they differ: a subject, and a description of each side's. Copies with none could not be compared."""


def read_checks(plan: str) -> list[Check]:
    """Those of the first run that followed this plan, earliest first."""
    files = sorted(Path(checks_folder(plan)).glob("rank-*.jsonl"))
    return sorted((check for file in files for check in Part[Check](Check, file)), key=lambda check: check.update)
