"""What the engine has learned of two runs, and the one function that makes a verdict of it."""

import math
from dataclasses import dataclass, field
from typing import Literal

from parity.compare.context import Context
from parity.compare.curves import Point
from parity.compare.evidence import Found
from parity.compare.pairing.gaps import Gap
from parity.compare.stages.metrics import reports_nan
from parity.console import plural

Verdict = Literal["identical", "close", "equivalent", "diverged", "inconclusive"]
PASSES = ("identical", "close", "equivalent")


@dataclass
class Comparison:
    context: Context
    problems: list[str]
    """Why the traces cannot vouch for their runs."""
    warnings: list[Found]
    curves: list[Point]
    furthest: list[Gap]
    """The weights that differ most after the last update in common."""
    doubts: list[str] = field(default_factory=list)
    """Why it proves nothing, from beyond the two traces: as when a run does not repeat itself."""
    remarks: list[str] = field(default_factory=list)
    seconds: tuple[float, float] | None = None

    @property
    def findings(self) -> list[Found]:
        """None from a run that was seen only in part, since what differs may be the part."""
        runs = self.context.runs
        if any(run.trace.manifest.leftovers for run in runs):
            return [found for found in self.context.findings if found.cause == "leftover-files"]
        lacks_a_rank = self.problems and any(len(run.ranks) < run.world for run in runs)
        return [] if lacks_a_rank or any(run.blind_spots() for run in runs) else self.context.findings

    @property
    def verdict(self) -> Verdict:
        return judge(self)[0]

    @property
    def passed(self) -> bool:
        return self.verdict in PASSES


def _judge_inference(context: Context) -> tuple[Verdict, str | None]:
    if not context.inference:
        return "inconclusive", "Neither run trained: no step of a torch.optim optimizer was seen."
    if context.findings:
        return "diverged", None
    evaluations = [each for run in context.runs for each in run.early_evaluations]
    if not evaluations:
        return "inconclusive", "Neither run called a model."
    if any(math.isnan(output.signed[0]) for each in evaluations for output in each.tied if output.signed):
        return "inconclusive", "Both runs' outputs hold NaN."
    return "close" if context.inexact else "identical", None


def judge(comparison: Comparison) -> tuple[Verdict, str | None]:
    """The verdict, and why it is inconclusive."""
    context = comparison.context
    a, b = context.runs
    first = min((found.update for found in context.findings), default=None)
    if reasons := comparison.doubts or comparison.problems:
        return "inconclusive", "\n".join(reasons)
    if not a.updates and not b.updates:
        return _judge_inference(context)
    if a.not_finite and b.not_finite and (first is None or first >= max(a.not_finite, b.not_finite)):
        return "inconclusive", f"Both runs reached NaN or infinity, by update {max(a.not_finite, b.not_finite)}."
    if first:
        return "diverged", None
    if a.halted or b.halted:
        return "inconclusive", "A run was ended early, and shows no difference up to there."
    if not a.trained and not b.trained:
        return "inconclusive", f"Neither run trained: no weight changed in {plural(a.updates, 'update')}."
    if reports_nan(a) and reports_nan(b):
        return "inconclusive", "Both runs report a loss of NaN or infinity."
    if context.floor and context.inexact:
        return "equivalent", None
    return "close" if context.inexact else "identical", None
