"""Whether two runs that sample their examples do so with the same odds."""

import math
from collections import Counter
from statistics import fmean, variance

from parity.compare.alignment import Alignment
from parity.compare.evidence import Evidence, Who
from parity.compare.replay.epochs import Epoch

_SIGMAS = 6.5
_LEAST_BATCHES, _COMMONEST = 8, 16


class OtherOdds(Evidence):
    cause = "data-order"
    by_label: bool

    def sentence(self, a: Who, b: Who) -> str:
        what = "labels" if self.by_label else "examples"
        return f"The samplers favour other {what}, by more than chance would: they have other weights."


def _draws(epochs: list[Epoch], by_content: bool) -> Counter[int]:
    ranks = (epoch.examples if by_content or not epoch.size else epoch.indices for epoch in epochs)
    return Counter(item for by_rank in ranks for items in by_rank.values() for item in items)


def _other_examples(mine: Counter[int], theirs: Counter[int]) -> bool:
    """Under the same odds, each draw of an example is as likely to be one run's as the other's."""
    counts = [(mine[item], theirs[item]) for item in mine | theirs if mine[item] + theirs[item] > 1]
    excess = sum((x - y) ** 2 / (x + y) - 1 for x, y in counts)
    return excess > _SIGMAS * math.sqrt(sum(2 * (1 - 1 / (x + y)) for x, y in counts)) + 3 * _SIGMAS


def _other_share(mine: list[Counter[int]], theirs: list[Counter[int]]) -> tuple[float, float] | None:
    """The batch is the unit, since a sampler may fill each one from few classes."""
    for label, _ in sum((*mine, *theirs), Counter()).most_common(_COMMONEST):
        x, y = ([batch[label] / (batch.total() or 1) for batch in side] for side in (mine, theirs))
        share, examples = fmean(x + y), sum(batch.total() for batch in mine)
        spread = max(variance(x) / len(x) + variance(y) / len(y), 2 * share * (1 - share) / (examples or 1))
        if abs(fmean(x) - fmean(y)) > _SIGMAS * (1 + 8 / len(x)) * math.sqrt(spread):
            return fmean(x), fmean(y)
    return None


def other_odds(a: list[Epoch], b: list[Epoch], alignment: Alignment) -> Evidence | None:
    a, b = a[: len(b)], b[: len(a)]
    mine, theirs = _draws(a, alignment.by_content), _draws(b, alignment.by_content)
    batches = [[labels for epoch in side for labels in epoch.labels] for side in (a, b)]
    if mine == theirs or mine.total() != theirs.total() or not a[0].size:
        return None
    if _other_examples(mine, theirs):
        return OtherOdds(False, update=b[0].update, rows=[["distinct examples", len(mine), len(theirs)]])
    fields = {len(labels) for side in batches for labels in side}
    if len(fields) == 1 and min(map(len, batches)) >= _LEAST_BATCHES and mine.keys() != theirs.keys():
        x, y = ([sum(labels, Counter()) for labels in side] for side in batches)
        if shares := _other_share(x, y):
            return OtherOdds(True, update=b[0].update, rows=[["share of one label", *shares]])
    if all(epoch.whole for epoch in (*a, *b)) and max(mine.values()) > 2 * len(a):
        alignment.leave("small differences in the sampler's odds, which are compared only statistically")
    return None
