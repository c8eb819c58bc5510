"""How many updates each run makes."""

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Who
from parity.console import plural


class Shorter(Evidence):
    """Its side is the shorter run."""

    cause = "run-length"
    updates: int
    stopped: bool
    seen: bool
    """Whether any backward pass was seen in it."""
    passes_left: int
    longer: Who
    longer_updates: int | None

    def sentence(self, a: Who, b: Who) -> str:
        ending = "is ended by --max-steps" if self.stopped else "exits cleanly"
        total = "goes on" if self.longer_updates is None else f"makes {self.longer_updates}"
        text = f"{self.side} {ending} after {plural(self.updates, 'update')}, and {self.longer} {total}."
        if not self.seen:
            text += " It ran a model, and no backward pass."
        elif self.passes_left:
            text += f" It ran {plural(self.passes_left, 'backward pass')} with no optimizer step after them."
        return text


def run_length(context: Context) -> Evidence | None:
    if context.parted is None or context.epochs_parted:
        return None
    (update, rank), (a, b) = context.parted, context.runs
    counts = [run.ranks[rank].updates if rank in run.ranks else 0 for run in (a, b)]
    short, long = (a, b) if counts[0] < counts[1] else (b, a)
    return Shorter(
        min(counts),
        short.stopped,
        seen=bool(short.ranks),
        passes_left=short.ends[0].backward_passes_left if short.ends else 0,
        longer=long.who,
        longer_updates=None if long.halted else max(counts),
        side=short.who,
        rows=[["updates", *counts]],
        update=update,
        rank=rank,
    )
