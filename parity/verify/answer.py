"""A comparison that is still open to more evidence, and what to make of several."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from parity.compare.closeness import LAST_BITS
from parity.compare.comparison import Comparison
from parity.report.conclusion import Keys, conclude
from parity.report.result import About, Cell, Finding, Result

LUCK = ("initial-weights", "data-order", "rng")
"""Causes that an unseeded script would show against itself."""
_WORST_FIRST = ("inconclusive", "diverged", "equivalent", "close", "identical")


@dataclass
class Answer:
    comparison: Comparison
    about: About = field(default_factory=About)

    def result(self, keys: Keys = ("a", "b")) -> Result:
        result = conclude(self.comparison, keys)
        own = result.about
        result.about = replace(
            self.about, allowed=own.allowed, resumed_after=own.resumed_after, largest_gap=own.largest_gap
        )
        if result.coverage and self.about.replayed:
            result.coverage.not_covered[:0] = self.about.replayed.unchecked
        return result


def _by_layout(finding: Finding) -> bool:
    """Whether another layout, precision or set of kernels could be all that it shows."""
    last_bits = finding.distance is not None and finding.distance < LAST_BITS and finding.cause != "nondeterminism"
    return last_bits or finding.cause in ("topology", "accumulation", "precision")


def suggest(result: Result) -> Result:
    if not result.about.sharpness and any(map(_by_layout, result.findings)):
        result.notes.append(
            "If the runs are meant to differ in layout, precision or kernels, run again with --equivalent: "
            "it asks whether they are still the same training."
        )
    by_luck = any(f.cause in LUCK or (f.cause == "nondeterminism" and f.subject in LUCK) for f in result.findings)
    if by_luck and not (result.about.replayed and result.about.replayed.replay):
        result.notes.append(
            "If this is only luck, run again with --replay: it takes luck out, and lists every other difference."
        )
    return result


def least_alike(results: Iterable[Result]) -> Result:
    return min(results, key=lambda r: (_WORST_FIRST.index(r.verdict), min((f.update for f in r.findings), default=0)))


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
