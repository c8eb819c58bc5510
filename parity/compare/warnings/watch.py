"""What every warning is built on."""

from parity.compare.evidence import Evidence
from parity.compare.runs import Run
from parity.trace.schema import Micro


class Watch:
    def for_the_next_training(self) -> "Watch":
        return self

    def at_update(self, run: Run) -> Evidence | None:
        return None

    def at_end(self, run: Run) -> Evidence | None:
        return None


def at(line: str | None) -> str:
    return f" at {line}" if line else ""


def identity(micro: Micro) -> list[object]:
    """The same for the same examples: their indices, or else their content."""
    return [batch.indices or batch.fields for batch in micro.batches] or [*micro.input_fields()]
