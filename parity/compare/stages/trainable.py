"""Which tensors the optimizer trains."""

from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.pair import Pair


class Frozen(Evidence):
    cause = "trainable"
    trains: Who
    more: int

    def sentence(self, a: Who, b: Who) -> str:
        more = f", and {self.more} more tensors differ likewise" if self.more else ""
        return f"{self.trains} trains {self.subject}; {self.side} freezes it or leaves it out of the optimizer{more}."


class MoreOptimizers(Evidence):
    cause = "optimizer"
    name: str

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{self.side} has more optimizers, and the one that steps here does not train {self.name}. "
            "Each step counts as an update, so the runs cannot be lined up."
        )


def trainable(pair: Pair) -> Evidence | None:
    a, b = pair.sides
    if pair.same_gradients:
        return None
    mine, theirs = a.optimizer.group_of, b.optimizer.group_of
    odd = [number for number, other in pair.tensors.items() if (number in mine) != (other in theirs)]
    if not odd:
        return None
    trains, frozen = pair.ordered(odd[0] in mine)
    if frozen.optimizer.of > trains.optimizer.of:
        row = ["optimizers", a.optimizer.of, b.optimizer.of]
        return MoreOptimizers(a.name(odd[0]), side=frozen.who, rows=[row], alternatives=["trainable"])
    return Frozen(
        trains.who,
        len(odd) - 1,
        side=frozen.who,
        subject=a.name(odd[0]),
        rows=[["tensors trained", len(mine), len(theirs)]],
        where=frozen.at("builds its optimizer", frozen.optimizer.where),
    )
