"""Asks reruns for the single operations of the updates in question."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.compare.comparison import Comparison
from parity.compare.evidence import Found
from parity.compare.operations import locate, update_in_question
from parity.compare.pairing.pair import Pair
from parity.record.config import OperationsConfig
from parity.trace.operations import Noted


class Locator:
    def __init__(self, findings: list[Found], folder: Path) -> None:
        self.findings, self._folder = list(filter(can_be_located, findings)), folder

    def config(self, side: int) -> OperationsConfig | None:
        """For a rerun of the first side or the second."""
        if not self.findings:
            return None
        (folder := self._folder / str(side)).mkdir(exist_ok=True)
        return OperationsConfig(str(folder), list(map(update_in_question, self.findings)))

    def read(self, again: Comparison, holds: Callable[[Found], bool] = lambda found: True) -> None:
        """`again` compares the two reruns."""
        a, b = again.context.runs
        for found in filter(holds, self.findings):
            if found.rank in a.ranks and found.rank in b.ranks:
                noted = (Noted(self._folder / side, found.rank, update_in_question(found)) for side in "01")
                pair = Pair(a.ranks[found.rank], b.ranks[found.rank], again.context)
                locate(found, pair, *noted)


def can_be_located(found: Found) -> bool:
    return found.detailed and found.evidence.focus is not None and found.update > 0 and not found.setup_explains


def shows_again(again: Comparison) -> Callable[[Found], bool]:
    seen = [(type(each.evidence), each.update) for each in again.findings]
    return lambda found: (type(found.evidence), found.update) in seen


@contextmanager
def locator(findings: list[Found], out: Path) -> Iterator[Locator]:
    with TemporaryDirectory(prefix=".operations-", dir=out.absolute()) as folder:
        yield Locator(findings, Path(folder))
