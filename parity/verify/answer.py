"""A comparison that is still open to more evidence, and what to make of several."""

from dataclasses import dataclass, field

from parity.compare.comparison import Comparison
from parity.report.conclusion import Keys, conclude
from parity.report.result import About, Cell, Result

LUCK = ("initial-weights", "data-order", "rng")
"""Causes that an unseeded script would show against itself."""
_WORST_FIRST = ("inconclusive", "diverged", "close", "identical")


@dataclass
class Answer:
    comparison: Comparison
    about: About = field(default_factory=About)

    def result(self, keys: Keys = ("a", "b")) -> Result:
        result = conclude(self.comparison, keys)
        result.about = self.about
        if result.coverage and self.about.replayed:
            result.coverage.not_covered[:0] = self.about.replayed.unchecked
        return result


def suggest_replay(result: Result) -> Result:
    by_luck = any(f.cause in LUCK or (f.cause == "nondeterminism" and f.subject in LUCK) for f in result.findings)
    if by_luck and not result.about.replayed:
        result.notes.append(
            "If this is only luck, run again with --replay: it takes luck out, and lists every other difference."
        )
    return result


def worst_of(results: dict[str, Result]) -> Result:
    """The result that matters most, with all of them as its grid."""
    worst = min(
        results.values(), key=lambda r: (_WORST_FIRST.index(r.verdict), min((f.update for f in r.findings), default=0))
    )
    if len(results) > 1:
        if worst.coverage:
            unseen = [what for each in results.values() if each.coverage for what in each.coverage.not_covered]
            worst.coverage.not_covered[:] = dict.fromkeys(unseen)
        worst.about.grid = [
            Cell(name, r.verdict, r.updates, r.findings, r.reason, r.metrics, r.differences)
            for name, r in results.items()
        ]
    return worst
