"""An evaluation that differs because a copy of the trained weights does, as a moving average's may."""

from collections import Counter

from parity.compare.closeness import apart
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, Who
from parity.compare.runs import Rank, Run
from parity.trace.format import Summary


class OtherAverage(Evidence):
    cause = "weight-average"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"The evaluation's outputs differ {apart(self.distance)}. Both runs keep a copy of the model that no "
            f"optimizer trains, such as a moving average, and its {self.subject} differs. The trained one does not."
        )


def _at_its_end(run: Run) -> Rank | None:
    again = Run(run.trace)
    while again.advance():
        pass
    return again.first


def _split(rank: Rank) -> tuple[list[Summary], dict[int, Summary]]:
    """The final values of the trained tensors, and of the others if they can be a copy of those."""
    final = rank.end.weights.detail.summaries() if rank.end and rank.end.weights.detail else {}
    trained = {number: final[number] for number in sorted(rank.trained) if number in final}
    models = {rank.tensors[number].model for number in trained}
    copies = {
        n: each
        for n, each in final.items()
        if rank.tensors[n].kind == "parameter" and rank.tensors[n].model not in models
    }
    layouts = [Counter(rank.tensors[number].layout for number in numbers) for numbers in (trained, copies)]
    moved = (digest != int(rank.tensors[n].digest, 16) or rank.tensors[n].seen for n, (digest, _) in copies.items())
    return list(trained.values()), copies if layouts[0] <= layouts[1] and any(moved) else {}


def other_average(context: Context, found: Evidence) -> Evidence | None:
    a, b = map(_at_its_end, context.runs)
    if not (a and b):
        return None
    (trained, mine), (other, theirs) = _split(a), _split(b)
    if sorted(trained) != sorted(other) or len(mine) != len(theirs):
        return None
    for number, digest in ((number, digest) for number, (digest, _) in mine.items()):
        if digest not in (each for each, _ in theirs.values()):
            name = a.tensors[number].name
            return OtherAverage(
                side=b.who,
                subject=name,
                rows=found.rows,
                distance=found.distance,
                alternatives=["evaluation"],
                focus=Focus.WEIGHTS,
            )
    return None
