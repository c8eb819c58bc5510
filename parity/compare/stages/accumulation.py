"""How many backward passes make an update, and when their gradients are cleared."""

from itertools import takewhile

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Rank
from parity.compare.stages.gradients import gradient_gaps, raw_gaps
from parity.console import plural


class OtherWindow(Evidence):
    cause = "accumulation"
    passes: tuple[int, int]
    first_update: bool

    def sentence(self, a: Who, b: Who) -> str:
        text = f"{a} makes this update from {plural(self.passes[0], 'backward pass')}, and {b} from {self.passes[1]}."
        if self.first_update:
            return text
        return f"{text} If an epoch ends here, the epochs may have other lengths, as drop_last causes."


class OtherZeroing(Evidence):
    cause = "accumulation"
    micro: int

    def sentence(self, a: Who, b: Who) -> str:
        if self.micro == 1:
            return f"{self.side} starts this update with gradients left over from before."
        return f"{self.side} clears its gradients before micro-batch {self.micro}, and loses the earlier ones."


class ClearsBeforeTheStep(Evidence):
    cause = "accumulation"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} clears its gradients between backward and the step, so it steps on none."


class Leaked(Evidence):
    cause = "accumulation"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} starts this update with gradients that the other optimizer's backward pass left here."


def _later(side: Rank, context: Context) -> int:
    return side.update.later.count if side.update.later and context.both_current else 0


def window(pair: Pair) -> Evidence | None:
    mine, theirs = (len(side.update.micro) + _later(side, pair.context) for side in pair.sides)
    passes, first = (mine, theirs), pair.a.updates == 1
    if passes[0] == passes[1]:
        return None
    unsure = [] if first else ["data-order"]
    return OtherWindow(passes, first, side=pair.b.who, rows=[["micro-batches", *passes]], alternatives=unsure)


def _steps_on_nothing(side: Rank) -> bool:
    since = takewhile(lambda event: event.name != "backward", reversed(side.optimizer.events))
    return not side.update.gradients.sketch[0] and any(event.name == "zero_grad" for event in since)


def zeroing(pair: Pair) -> Evidence | None:
    if len(idle := [side for side in pair.sides if _steps_on_nothing(side)]) == 1 and gradient_gaps(pair):
        row = ["gradient norm at the step", *(side.update.gradients.sketch[0] for side in pair.sides)]
        return ClearsBeforeTheStep(side=idle[0].who, rows=[row])
    for number, (mine, theirs) in enumerate(zip(pair.a.update.micro, pair.b.update.micro, strict=False), 1):
        if mine.kept == theirs.kept:
            continue
        if not (raw_gaps(pair) if pair.context.alignment else gradient_gaps(pair)):
            return None
        keeps, clears = pair.ordered(mine.kept)
        row = [f"gradients before micro-batch {number}", *("kept" if x.kept else "cleared" for x in (mine, theirs))]
        if number == 1 and keeps.update.detail.leaked:
            return Leaked(side=keeps.who, rows=[row], where=keeps.at("builds this optimizer", keeps.optimizer.where))
        return OtherZeroing(number, side=keeps.who if number == 1 else clears.who, rows=[row])
    return None
