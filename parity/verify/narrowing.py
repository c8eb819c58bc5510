"""Under --every, a difference is first placed between two updates. Reruns that read each update then find it."""

from dataclasses import replace

from parity.compare import modes
from parity.compare.engine import compare
from parity.compare.outcome import Outcome
from parity.verify.reruns import run_again
from parity.verify.runner import Recorded, Runner


def narrow(outcome: Outcome, a: Recorded, b: Recorded, runner: Runner) -> tuple[Recorded, Recorded]:
    """Puts the real first difference in place of the one that was seen. Returns the starts that show it."""
    rules, seen = runner.rules, next(iter(outcome.findings), None)
    if outcome.verdict != "diverged" or not (seen and seen.since):
        return a, b
    stored = any(each.trace.manifest.every and not each.side for each in (a, b))
    if stored or rules.starts.no_reruns:
        advice = "record both runs without --every" if stored else "leave out --no-reruns"
        outcome.note(f"To find the update and its cause, {advice}.")
        return a, b
    # One more update, for whatever is evaluated or saved after the one in question.
    whole = seen.after_training or seen.update + 1 >= (rules.max_steps or float("inf"))
    config = runner.config if whole else replace(runner.config, max_steps=seen.update + 1, finish=False)
    config = replace(config, scheme=a.trace.scheme, like_format=a.trace.manifest.version)  # As a baseline asks.

    def in_full(first: Recorded) -> Recorded:
        if not first.trace.manifest.every:
            return first
        name, purpose = f"{first.name}-in-full", f" again, reading every update up to {seen.update}"
        return run_again(runner, outcome, name, first, config, purpose)

    x, y = in_full(a), in_full(b)
    mode, labels = modes.plain(rules.tolerance, None if whole else config.max_steps), outcome.sides
    closer = compare(x.trace, y.trace, mode, (labels[0].label, labels[1].label), allowances=outcome.allowances)
    if closer.verdict != "diverged" or closer.findings[0].update > seen.update:
        outcome.note(f"Reruns that read every update could not place it: {closer.reason or 'they agree that far.'}")
        return a, b
    outcome.explain(seen.cause, lambda _: closer.findings[0].but(in_full=closer))
    return x, y
