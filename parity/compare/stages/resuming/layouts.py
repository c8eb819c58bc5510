"""What can be said of a resume onto another layout before any number is scored."""

from parity.compare.evidence import Evidence, Found, Who
from parity.compare.join import Join
from parity.compare.runs import Run
from parity.compare.stages.resuming.stepping import LostSlots
from parity.console import plural
from parity.trace.reader import Trace


class OtherGlobalPlace(Evidence):
    cause = "data-order"
    shift: int | None
    """In updates, if the whole run has that global batch at all."""

    def sentence(self, a: Who, b: Who) -> str:
        if self.shift is None:
            return f"{b} goes on with other examples than {a}, in a global batch that {a} never has."
        return f"{b} {'skips' if self.shift > 0 else 'repeats'} the examples of {plural(abs(self.shift), 'update')}."


def _examples(run: Run) -> set[int]:
    batches = [batch for rank in run.active for micro in rank.update.micro for batch in micro.batches[:1]]
    return {index for batch in batches for index in batch.sampled() or batch.example_digests()}


def across_layouts(whole_trace: Trace, resumed_trace: Trace, join: Join, sides: tuple[Who, Who]) -> list[Found]:
    whole, resumed = Run(whole_trace), Run(resumed_trace)
    evidence: list[Evidence] = []
    resumed.advance()
    states = [rank.update.state for rank in resumed.active]
    if join.slots and all(state and not any(each.sketch[0] for each in state.slots.values()) for state in states):
        evidence.append(LostSlots(sorted(join.slots), True, side=sides[1], subject=min(join.slots)))
    first, shifts, size = _examples(resumed), [], 0
    while whole.advance():
        shift, examples = whole.updates - join.update - 1, _examples(whole)
        shifts += [shift] if examples == first else []
        size = size if shift else len(examples)
    if first and size == len(first) and 0 not in shifts:  # Another global batch size is a finding of its own.
        evidence.append(OtherGlobalPlace(min(shifts, key=abs, default=None), side=sides[1]))
    return [Found(each, sides, 1) for each in evidence]
