"""An outcome that is still open to more evidence, and what to make of several."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from parity.compare.outcome import Outcome
from parity.report.conclusion import Keys, conclude
from parity.report.result import About, Cell, Result

_WORST_FIRST = ("inconclusive", "diverged", "equivalent", "close", "identical")


@dataclass
class Answer:
    outcome: Outcome
    about: About = field(default_factory=About)
    seconds: tuple[float, float] | None = None
    behind: Result | None = None

    def result(self, keys: Keys = ("a", "b")) -> Result:
        result = conclude(self.outcome, keys, self.about, self.behind)
        for side, seconds in zip(result.sides.values(), self.seconds or (), strict=False):
            side["seconds"] = round(seconds, 1) or None
        return result


def suggest(result: Result) -> Result:
    if result.by_layout and not (result.about.sharpness or result.about.comparator or result.behind):
        result.notes.append(
            "If the runs are meant to differ in layout, precision or kernels, run again with --equivalent: "
            "it asks whether they are still the same training."
        )
    if result.by_seed and not result.about.comparator and not (result.about.replayed and result.about.replayed.replay):
        result.notes.append(
            "If only the seeds differ, run again with --replay: it takes them out, and lists every other difference."
        )
    return result


def least_alike(results: Iterable[Result]) -> Result:
    def rank(result: Result) -> tuple[int, bool, int]:
        first = min((each.update for each in result.findings), default=0)
        return _WORST_FIRST.index(result.verdict), bool(result.behind and result.behind.passed), first

    return min(results, key=rank)


def worst_of(results: dict[str, Result]) -> Result:
    """The result that matters most, with all of them as its grid."""
    worst = least_alike(results.values())
    if len(results) > 1:
        if worst.coverage:
            unseen = [what for each in results.values() if each.coverage for what in each.coverage.not_covered]
            worst.coverage.not_covered[:] = dict.fromkeys(unseen)
        worst.about.grid = [
            Cell(name, r.verdict, r.updates, r.findings, r.reason, r.metrics, r.differences)
            for name, r in results.items()
        ]
    return worst
