"""Whether a start was fed by an earlier one."""

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Who
from parity.console import some


class Leftovers(Evidence):
    cause = "leftover-files"
    files: list[str]

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} read {some(self.files)}, which an earlier start wrote: a checkpoint, or a stale cache."


def leftovers(context: Context) -> Evidence | None:
    for run in context.runs:
        if files := run.trace.manifest.leftovers:
            return Leftovers(files, side=run.who, subject=files[0])
    return None
