"""Noise or bug? Runs the sides again up to their first difference, to see if they repeat, and where."""

from dataclasses import replace

from parity.compare.engine import compare
from parity.compare.fixes import fix
from parity.compare.layers import name_layer
from parity.compare.result import Finding, Result
from parity.compare.step import AT_EXIT
from parity.storage import remove
from parity.verify.runner import Recorded, Runner

LUCK = ("initial-weights", "data-order", "rng")
"""Causes that an unseeded script would show against itself."""


def _noise(first: Recorded, again: Recorded, limit: int, runner: Runner) -> Finding | None:
    label = first.trace.manifest["label"]
    control = compare(first.trace, again.trace, runner.rules.tolerance, labels=("first run", "second run"))
    found = next((f for f in control.findings if f.cause != "run-length" and f.update <= limit), None)
    if found is None:
        return None
    evidence = (
        f"{label} does not repeat itself. Run twice, it first differs at the stage {found.cause}: {found.evidence}"
    )
    framework = control.sides["a"]["framework"]
    values = [[f"{name} ({label}, twice)", *row] for name, *row in found.values]
    return replace(
        found,
        cause="nondeterminism",
        evidence=evidence,
        fix=fix("nondeterminism", framework),
        values=values,
        agreed="",
        alternatives=[],
        subject=found.cause,
    )


def follow_up(result: Result, a: Recorded, b: Recorded, runner: Runner, same_script: bool) -> None:
    """Where only numbers differ, or one script differs from itself in what luck decides, amend `result`."""
    if result.verdict != "diverged" or runner.peers.count > 1:
        return
    finding = result.findings[0]
    by_luck = same_script and finding.cause in (*LUCK, "data-content")
    if finding.distance is None and not by_luck:
        return
    by_layer = finding.cause in ("forward", "gradient") and a.side is not None
    # An evaluation, or a change at exit, shows only if the script is let go past the update.
    past = finding.cause == "evaluation" or finding.agreed == AT_EXIT
    steps = min(finding.update + past, runner.rules.max_steps or finding.update + past)
    reruns = []
    for first in (b,) if by_luck else (b, a):
        if first.side is None:
            continue
        name = f"{first.name}-again-{runner.runs}"
        purpose = f" again, up to update {finding.update}"
        again = runner.record(
            name, first.side, max_steps=steps, layers_at=finding.update if by_layer else None, purpose=purpose
        )
        remove(runner.out / "work" / name)
        if again.failed:
            result.notes.append(f"{first.side.label} could not be run again: it {again.trace.manifest['failure']}")
            return
        if noise := _noise(first, again, finding.update, runner):
            result.verdict, result.findings = "inconclusive", [noise]
            result.reason = (
                f"{first.side.label} does not repeat itself, so a difference from the other run proves nothing."
            )
            return
        reruns.append(again.trace)
    if by_layer:
        name_layer(finding, *reversed(reruns))
    who = "Each run repeats" if len(reruns) == 2 else "The run repeats"
    finding.evidence += f" {who} itself, so this is not noise."
