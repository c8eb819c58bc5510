"""What --allow adds to a replay: settings that the second run is given, and luck that was not allowed."""

from collections import defaultdict

from parity.compare.alignment import Alignment
from parity.compare.context import Context
from parity.compare.depth import EveryCause
from parity.compare.evidence import Evidence, Found, Who
from parity.compare.pairing.pair import Pair
from parity.compare.stages.optimizer import algorithm
from parity.trace.format import spans
from parity.trace.schema import Spans, Value


class Luck(Evidence):
    what: str

    def sentence(self, a: Who, b: Who) -> str:
        return f"{b} differs from {a} by {self.what}{f', first in {self.subject}' if self.subject else ''}."


class LuckyStart(Luck):
    cause = "initial-weights"


class LuckyOrder(Luck):
    cause = "data-order"


class LuckyContent(Luck):
    cause = "data-content"


class LuckyDraws(Luck):
    cause = "rng"


def allowed_settings(pair: Pair) -> list[tuple[Spans, dict[str, Value]]]:
    """For the second run's step: the first one's value of each rate and setting that is allowed to differ."""
    allowances, a, b = pair.context.allowances, pair.a.optimizer, pair.b.optimizer
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, other in pair.tensors.items() if allowances else ():
        if number in a.group_of and other in b.group_of:
            members[a.group_of[number], b.group_of[other]].append(other)
    given = []
    for (x, y), numbers in members.items():
        mine, theirs = ({"lr": each.lr[n], **algorithm(each.kind, each.settings[n])} for each, n in ((a, x), (b, y)))
        values = {
            name: value
            for name, value in mine.items()
            if value != theirs.get(name, None if name == "decoupled_weight_decay" else value)
            and any(each.covers("learning-rate" if name == "lr" else "optimizer", name) for each in allowances)
        }
        if values:
            given.append(([(start, stop) for start, stop in spans(sorted(numbers))], values))
    return given


def count_luck(context: Context, alignment: Alignment) -> None:
    """Without --replay, whatever the tape has taken out and the user has not allowed is a finding."""
    kinds = {"initial-weights": LuckyStart, "data-order": LuckyOrder, "data-content": LuckyContent}
    for entry in alignment.neutralised.values():
        subjects = alignment.redrawn if entry.cause == "initial-weights" else [None]
        for subject in subjects:
            kind = kinds.get(entry.cause, LuckyDraws)
            evidence = kind(entry.evidence, subject=subject, side=context.sides[1], update=entry.update)
            if not context.excuses(evidence):
                context.findings = EveryCause().add(context.findings, Found(evidence, context.sides, entry.update))
    alignment.neutralised = {}
