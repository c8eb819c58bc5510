"""Whether two implementations of one model give the same outputs: each as it is, and each widened."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from parity.compare.evidence import Evidence, Sides, found
from parity.compare.outcome import PASSES, Doubt, Outcome
from parity.compare.sketches import LAST_BITS
from parity.compare.values.explaining import Explanation
from parity.compare.values.following import find_parting
from parity.compare.values.outputs import Matched, Outputs, Rounding, Row, match_outputs, rounding, which_are_wrong
from parity.compare.values.precision import explain_precision
from parity.console import plural, some
from parity.record.config import ValuesConfig
from parity.trace.values import Observed

Start = Callable[[int, ValuesConfig], Observed]
"""Runs the first side or the second."""

EXACT = 1e-9
"""float64 leaves gaps of about 1e-15, and float32 cannot show one under 1e-7."""
TOLERANCES = (1e-10, 1e-6)
"""For the sums of values: in float64, and behind something that was rounded to float32."""
_SINGLE, _TYPES = 2.0**-23, {2.0**-23: "float32", 2.0**-10: "float16", 2.0**-7: "bfloat16"}
TIMES = 8
"""How much further than rounding was measured to reach a gap must lie, to be a fault."""
BLUNT, _MOST_EXPECTED = 0.2, 0.05


@dataclass
class Judged:
    comparator: str = "widened"
    limit: float | None = None
    """The gap in the outputs above which it is a fault."""
    outputs: list[tuple[str, str]] = field(default_factory=list)
    """The names of those that agree."""


class Implementations:
    def __init__(self, outcome: Outcome, sides: Sides, start: Start, update: int = 0) -> None:
        self.outcome, self.sides, self.start, self.judged = outcome, sides, start, Judged()
        self.update = update
        # The first example is followed at once, since most faults show there, and that saves two starts.
        self.configs = [ValuesConfig(widen="at use", calls=[0], example=0)] * 2
        self.real: list[Observed] = []
        self.wide: list[Observed] = []
        self.roundings: list[Rounding] = []

    def judge(self, real: list[Observed]) -> Judged:
        """`real` are the sides as they are."""
        outcome, self.real = self.outcome, real
        for who, observed in zip(self.sides, real, strict=True):
            if observed.failure:
                outcome.doubt(f"{who} {observed.failure}.", Doubt.INCOMPLETE)
            elif not any(call.outputs for call in observed.calls):
                problem = "runs no torch model: no module with weights was called, or none returned a tensor"
                outcome.doubt(f"{who} {problem}.", Doubt.INCOMPLETE)
        if not outcome.complete:
            return self.judged
        self.wide = [self._widened(side) for side in (0, 1)]
        self.roundings = [rounding(*both) for both in zip(real, self.wide, strict=True) if not both[1].failure]
        if failed := [side for side in (0, 1) if self.wide[side].failure]:
            self._by_the_noise_floor(failed[0], f"it {self.wide[failed[0]].failure}")
        elif self._repeat():
            self._widened_outputs()
        return self.judged

    def _widened(self, side: int) -> Observed:
        observed = self.start(side, self.configs[side])
        if observed.failure and self.configs[side].widen == "at use":
            self.configs[side] = replace(self.configs[side], widen="in place")
            observed = self.start(side, self.configs[side])
        return observed if observed.calls else replace(observed, failure=observed.failure or "called no model")

    def _repeat(self) -> bool:
        """Whether each side had the same weights and inputs both times, but for rounding."""
        for who, real, wide in zip(self.sides, self.real, self.wide, strict=True):
            x, y = real.calls[0], wide.calls[0]
            slack = max(x.epsilon, y.epsilon, LAST_BITS)
            tokens = len(x.tokens) == len(y.tokens) and all(
                abs(m - n) <= (0 if x.of_tokens else slack * abs(m)) for m, n in zip(x.tokens, y.tokens, strict=True)
            )
            if not tokens or abs(x.weights - y.weights) > slack * x.weights:
                what = "weights" if tokens else "inputs"
                self.outcome.doubt(f"{who} has other {what} each time that it runs. Seed it, or load its {what}.")
        return not self.outcome.reason

    # Widened

    def _widened_outputs(self) -> None:
        outputs = match_outputs(self.wide[0], self.wide[1], EXACT)
        if outputs.difference and self._round_weights():
            outputs = match_outputs(self.wide[0], self.wide[1], EXACT)
        if not (difference := outputs.difference):
            self._check_precision()
            return self._agreed(outputs, EXACT)
        if (stray := self._strays()) is not None:
            # A kernel may misread float64, and then most of the gap is of widening's making.
            real = self._against_the_floor(stray)[0].difference
            if not real or TIMES * (real.distance or 1) < (difference.distance or 1):
                return self._by_the_noise_floor(stray, "it then gives other outputs")
        seen = self._finding(difference)
        with self.outcome.explaining():
            traced = self._traced(difference, self.wide, self.configs)
            explanation = self._explanation(traced, TOLERANCES[0])
            if explanation and (rounded := explanation.rounded()):
                return self._behind(*rounded, traced)
            seen = self._finding(difference, explanation)
        return self.outcome.add(seen)

    def _round_weights(self) -> bool:
        """Where one side stores its weights in a narrower type, the other's are rounded to it."""
        stored = [min(call.stored_epsilon for call in each.calls) for each in self.wide]
        side = stored.index(min(stored))
        if stored[0] == stored[1]:
            return False
        dtype = _TYPES[max(stored)]
        config = replace(self.configs[side], weights_as=dtype)
        if (again := self.start(side, config)).failure:
            return False
        self.wide[side], self.configs[side] = again, config
        self.outcome.note(
            f"{self.sides[1 - side]} has its weights in {dtype}, so those of {self.sides[side]} were rounded to it."
        )
        return True

    def _behind(self, what: str, epsilon: float, traced: list[Observed]) -> None:
        """The values first part by no more than the rounding of `what`, and a fault may lie behind that."""
        outcome, reach = (
            self.outcome,
            max(each.worst / each.epsilon if each.epsilon else 1.0 for each in self.roundings),
        )
        limit, fine = TIMES * max(reach, 1.0) * epsilon, epsilon <= _SINGLE
        outputs = match_outputs(self.wide[0], self.wide[1], min(limit, 1.0))
        if difference := outputs.difference:
            later = self._explanation(traced, TOLERANCES[1]) if fine else None
            later = later if later and not later.rounded() else None
            if later or not fine or (difference.distance or 1) > TIMES * LAST_BITS:
                return outcome.add(self._finding(difference, later))
        elif fine:
            outcome.note(f"Widening cannot take away the rounding of {what}.", PASSES)
            self._check_precision()
            return self._agreed(outputs, limit)
        return outcome.doubt(
            f"The values first part by the rounding of {what}, which is {_TYPES[epsilon]}. A fault could hide behind "
            "that. Give both sides the same values there, or keep them in a wider type."
        )

    def _traced(self, difference: Matched, have: list[Observed], configs: list[ValuesConfig]) -> list[Observed]:
        """Both sides, with the values of a wrong example."""
        rows = difference.pairs[0] if difference.pairs else (difference.wrong[0] or difference.wrong[1])[:1] * 2
        return [self._following(side, row, have[side], configs[side]) for side, row in enumerate(rows)]

    def _following(self, side: int, row: Row, have: Observed, config: ValuesConfig) -> Observed:
        number = min(row.call, len(have.calls) - 1)
        call = have.calls[number]
        if row.example * call.length + row.position in call.followed:
            return have
        # A script may call the parts of its model one after another.
        models = [each.model for each in have.calls[max(0, number - 64) : number + 1]][::-1]
        count = next((n for n, model in enumerate(models) if model in models[:n]), len(models))
        calls, position = [call.number - n for n in range(count)], max(0, row.position + 8 - config.tokens)
        return self.start(side, replace(config, calls=calls, example=row.example, position=position))

    def _explanation(self, traced: list[Observed], tolerance: float) -> Explanation | None:
        parting = find_parting(traced[0], traced[1], tolerance)
        explanation = parting and Explanation(parting, self.sides)
        return explanation if explanation and (explanation.parting.parts or explanation.reordered) else None

    def _finding(self, difference: Matched, explanation: Explanation | None = None) -> Evidence:
        seen = explanation.evidence() if explanation else found("forward", "implementations")
        if difference.other_inputs and not (explanation and difference.gaps == [] and not self._of_tokens()):
            seen = found("data-content", "implementations")
        name = difference.fields[1].name
        facts = {"wrong": which_are_wrong(difference), "output": None if name == "0" else name}
        return seen.but(sides=self.sides, update=self.update, distance=difference.distance, **facts)

    def _of_tokens(self) -> bool:
        return all(each.calls[0].of_tokens for each in self.real)

    # Each side against itself

    def _strays(self) -> int | None:
        """The side that rounding takes much further than it does the other, counting in each one's epsilon."""
        for side, (mine, theirs) in enumerate((self.roundings, self.roundings[::-1])):
            times = max(1.0, mine.epsilon / theirs.epsilon) if theirs.epsilon else 1.0
            least = max(mine.epsilon, LAST_BITS / TIMES)
            # From float32 to bfloat16, that estimate would excuse outputs that are all rounding.
            usual = min(theirs.usual * times, max(theirs.usual, _MOST_EXPECTED))
            if mine.usual > TIMES * max(usual, least):
                return side
            if mine.worst > 4 * TIMES * max(theirs.worst * times, least):
                return side
        return None

    def _check_precision(self) -> None:
        side = self._strays()
        if side is None:
            return
        rows = [["gap to its own run in float64", *(each.usual for each in self.roundings)]]
        rows.append(["the same, at worst", *(each.worst for each in self.roundings)])
        seen = found("precision", "implementations", side=self.sides[side], sides=self.sides, rows=rows)
        self.outcome.add(seen.but(update=self.update))
        self.outcome.explain("precision", lambda known: known.explained(self._where_it_rounds(side)))

    def _where_it_rounds(self, side: int) -> Evidence | None:
        own, config = self.roundings[side], replace(self.configs[side], weights_as=None)
        assert own.worst_row
        real, wide = (
            self._following(side, own.worst_row, self.real[side], each)
            for each in (replace(config, widen=None), config)
        )
        return explain_precision(real, wide, own.epsilon, self.sides[side])

    # Where a side cannot be widened

    def _against_the_floor(self, side: int) -> tuple[Outputs, float]:
        """That side as it is, against the other one widened."""
        other = rounding(self.real[1 - side], self.wide[1 - side])
        calls = self.real[side].calls
        epsilon = max(each for call in calls for each in (call.epsilon, *(output.epsilon for output in call.outputs)))
        times = max(1.0, epsilon / other.epsilon) if other.epsilon else 1.0
        limit = max(TIMES / 2 * max(other.worst * times, epsilon), EXACT)
        a, b = (self.real[n] if n == side else self.wide[n] for n in (0, 1))
        return match_outputs(a, b, min(limit, 1.0)), limit

    def _by_the_noise_floor(self, side: int, why: str) -> None:
        outcome, who = self.outcome, self.sides[side]
        self.judged.comparator = "noise-floor"
        if self.wide[1 - side].failure:
            return outcome.doubt(f"Neither side runs in float64, so rounding cannot be measured. As for {who}, {why}.")
        outcome.note(f"{who} does not run in float64 ({why}). It was held to the rounding of {self.sides[1 - side]}.")
        outputs, limit = self._against_the_floor(side)
        if difference := outputs.difference:
            outcome.add(seen := self._finding(difference))
            have = [self.real[n] if n == side else self.wide[n] for n in (0, 1)]
            configs = [replace(each, widen=None) if n == side else each for n, each in enumerate(self.configs)]

            def locate(known: Evidence) -> Evidence | None:
                explanation = self._explanation(self._traced(difference, have, configs), 10 * TOLERANCES[1])
                return self._finding(difference, explanation) if explanation else None

            return outcome.explain(seen.cause, locate) if limit < 100 * LAST_BITS else None
        if limit > BLUNT:
            return outcome.doubt(
                f"Rounding alone could move the outputs by {limit:.2g} of their size, and hide any fault."
            )
        return self._agreed(outputs, limit)

    # A pass

    def _agreed(self, outputs: Outputs, limit: float) -> None:
        outcome = self.outcome
        outcome.agreement, self.judged.limit = "equivalent", limit
        if not outputs.comparable:
            shapes = [
                some([str(list(each.shape)) for each in rest if each.main] or ["none"]) for rest in outputs.unpaired
            ]
            outcome.doubt(
                f"The outputs cannot be paired. For each example or token, {self.sides[0]} gives "
                f"the shape {shapes[0]}, and {self.sides[1]} gives {shapes[1]}.",
                Doubt.NO_PASS,
            )
        for matched in outputs.matched:
            self._leave(matched)
            self.judged.outputs.append((matched.fields[0].name, matched.fields[1].name))
        for who, unpaired in zip(self.sides, outputs.unpaired, strict=True):
            if unpaired:
                outcome.leave(f"the output {some(list(dict.fromkeys(e.name for e in unpaired)))}, which only {who} has")
        roundings = " and ".join(f"{each.usual:.2g}" for each in self.roundings)
        widened = self.judged.comparator == "widened"
        text = f"{'In float64 the' if widened else 'The'} outputs lie within {outputs.largest_gap:.1g} of each other,"
        text += f" where a gap of {limit:.1g} is a fault." + widened * f" Their own rounding moves them by {roundings}."
        outcome.note(text, PASSES)

    def _leave(self, matched: Matched) -> None:
        outcome = self.outcome
        if matched.nan:
            outcome.doubt("Both sides' outputs hold NaN.", Doubt.NO_PASS)
        if not matched.gaps:
            outcome.leave(f"the output {matched.fields[1].name}, which is of a whole batch")
        if matched.unordered and any(matched.alone):
            outcome.doubt(
                "The models are given unlike inputs, and one has outputs that the other lacks.", Doubt.NO_PASS
            )
        elif matched.unordered:
            outcome.leave("which output belongs to which example, since the models are given unlike inputs")
        counts = []
        for who, own, alone in zip(self.sides, matched.fields, matched.alone, strict=True):
            if alone:
                outcome.leave(f"{plural(len(alone), 'output')} of {who}, for padding or for what only it is given")
            left = set(alone)
            rows = [row for row in own.rows if row not in left]
            # The side to count is one that keeps each example in one piece, and apart from the others.
            decodes, prompted = any(row.key is None for row in rows), any(row.prompt for row in rows)
            counts.append((prompted, not decodes, len({row.sequence for row in rows})))
        outcome.covered.examples = max(outcome.covered.examples, max(counts)[2])
