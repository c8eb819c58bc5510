"""A portable baseline on other hardware, or of a run that does not repeat itself.

The real run shows its precision, and the widened one all else.
"""

from collections.abc import Callable
from dataclasses import replace
from statistics import median_low

from parity.compare import modes
from parity.compare.comparators import Envelope
from parity.compare.engine import compare
from parity.compare.outcome import Doubt, Outcome, Reach
from parity.compare.sketches import LAST_BITS
from parity.compare.stages.batches import had_rounded_inputs
from parity.console import plural, short
from parity.report.result import About, WidenedBaseline
from parity.trace.format import PORTABLE_VERSION
from parity.trace.reader import Trace
from parity.verify.answer import Answer
from parity.verify.portable import failure, is_portable, updates_of
from parity.verify.rules import Rules

_HARDWARE = {"cpu", "gpu", "threads"}
_FLOAT32 = Envelope({"loss": [1e-6], "": [LAST_BITS]})
"""What values that were rounded to float32 may do to the update at which they first show."""
_SURE = 10
"""Three projections understate a gap so many times over about once in 700."""


def _reach(past: Trace, rules: Rules) -> int:
    held = Envelope(past.manifest.envelope).updates
    return min(held, rules.max_steps or held)


def _given_other_bits(outcome: Outcome) -> bool:
    """Whether data or starting weights may have been rounded otherwise in float32, before they came to torch."""
    weights = (gap for (_, stage), gap in outcome.tolerated.items() if stage == "starting weights")
    return had_rounded_inputs(outcome) or any(weights)


def _judge_widened(rules: Rules, past: Trace, now: Trace, real: Outcome) -> tuple[Outcome | None, int, str | None]:
    """The outcome if there is one, for how many updates, and why those are fewer than the baseline allows."""
    reach, made, why = _reach(past, rules), updates_of(now), failure(now)
    if made < reach:  # The real run is of the right length, so it is widening that has ended this one.
        reach, why = made, why or f"{now.manifest.label} ends after {plural(made, 'update')}."
    if why and now.log:
        why += f" Its log is {short(now.log)}"

    def within(envelope: Envelope) -> Outcome:
        mode = modes.plain(envelope, reach if why or reach < updates_of(past) else None)
        return compare(past, now, mode, allowances=real.allowances, by_themselves=real)

    outcome = within(envelope := Envelope(past.manifest.envelope))
    if outcome.verdict == "diverged" and _given_other_bits(coarse := within(_FLOAT32)):
        update = outcome.findings[0].update
        if all(each.update > update for each in coarse.found):
            reach = update - 1
            why = "its data or starting weights have other last bits here, as when numpy computes them in float32."
            outcome = within(envelope)
        elif coarse.found[0].update == update:  # The first stage to differ may only show that rounding.
            outcome = coarse
    if not reach or outcome.reason:
        return None, 0, why or outcome.reason
    return outcome, reach, why


def _by_the_widened(outcome: Outcome, real: Outcome, reach: int, held: int, since: str) -> Answer:
    """Its metrics, weights and traces are those of the real runs."""
    envelopes = [Envelope(outcome.runs[0].trace.manifest.envelope)]
    if _given_other_bits(outcome):  # A fault that is any smaller would have been put down to those.
        envelopes.append(_FLOAT32)

    def width(update: int, stage: str) -> float:
        return max(each.at(update, stage).rtol or 0 for each in envelopes)

    outcome = replace(outcome, runs=real.runs, agreement="close")
    if real.reason:
        outcome.doubt(real.reason, Doubt.NO_PASS)
    judged = f"{since}, so the runs were judged widened, with every float in float64."
    if not outcome.passed:
        outcome.note(f"{judged} The figures of the finding are theirs.", ["diverged"])
        return Answer(outcome, About(portable_updates=reach, widened_baseline=WidenedBaseline(None, None)))
    faults = [float(f"{_SURE * width(n + 1, 'backward'):.1g}") for n in range(reach)]
    outcome.note(
        f"{judged} That would have caught a fault of {100 * max(faults):g}% of the gradient, or of "
        f"{width(reach, 'loss'):g} of the loss, in any of the {plural(reach, 'update')}."
    )
    if held < real.updates:
        after = f" after update {held}" if held else ""
        hidden = f"faults of precision{after} that bring in no new 16-bit dtype, and branches that float64 skips"
        outcome.leave(hidden, Reach.UPDATES)
    sharpness = WidenedBaseline(median_low(faults), max(faults))
    return Answer(outcome, About(portable_updates=reach, widened_baseline=sharpness))


def on_other_hardware(
    rules: Rules, past: Trace, now: Trace, limit: int | None, widen: Callable[[], Trace]
) -> Answer | None:
    """None unless the baseline is portable, and has to be. `widen` makes the widened start."""
    if not is_portable(past) or rules.tolerance:
        return None
    allowances = rules.replay.allowances
    exact = compare(past, now, allowances=allowances)
    elsewhere = not _HARDWARE.isdisjoint(exact.setup_differences())
    if exact.verdict != "diverged" or not (elsewhere or past.manifest.noisy):
        return None
    since = "This is other hardware than the baseline's" if elsewhere else "The baseline's run does not repeat itself"
    if past.manifest.inference:
        envelope = Envelope(past.manifest.envelope)
        outcome = compare(past, now, modes.plain(envelope.at(1, "")), allowances=allowances)
        outcome.note(f"{since}, so its outputs were allowed a gap of {envelope.at(1, '').rtol:.1g}.")
        return Answer(outcome)
    envelope, made, held = Envelope(past.manifest.envelope), exact.runs[0].updates, _reach(past, rules)
    # Past the envelope the numbers may be anything, but the run must still be sound and whole.
    drifted = modes.beyond_rounding(limit, dtypes=past.manifest.version >= PORTABLE_VERSION)
    whole = compare(past, now, drifted, allowances=allowances)
    first = modes.plain(envelope, held if held < made else None) if held else replace(drifted, stages=[])
    outcome = compare(past, now, first, allowances=allowances)
    for seen in whole.findings if outcome.passed else ():
        outcome.add(seen.but(agreed=""))

    why = past.manifest.not_widened
    if outcome.passed and past.widened:
        labelled = past.widened.amended(label=past.manifest.label)
        widened, reach, why = _judge_widened(rules, labelled, widen(), whole)
        if widened and (reach >= held or not widened.passed):
            answer = _by_the_widened(widened, whole, reach, held, since)
            if why:
                answer.outcome.note(f"The widened run cannot judge what follows update {reach}: {why}")
            return answer
        why = why or f"it holds for only {plural(reach, 'update')}."
    if held:
        outcome.note(
            f"{since}, so {held} of its {plural(made, 'update')} were held to its "
            f"envelope, which is at most {envelope.for_inputs(held).rtol:g} wide."
        )
    else:
        outcome.doubt(f"{since}, {'where' if elsewhere else 'so'} only a widened run can judge.", Doubt.NO_PASS)
    if why:
        outcome.note(f"The widened run cannot judge: {why}")
    return Answer(outcome, About(portable_updates=held))
