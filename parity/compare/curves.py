"""Both runs' curves, and which stages differ at each update, in a bounded number of points."""

from dataclasses import dataclass

from parity.compare.context import Context
from parity.compare.pairing.gaps import Gap
from parity.compare.pairing.pair import Pair
from parity.compare.pairing.ranks import Pairs
from parity.compare.runs import Run
from parity.compare.table import GRID
from parity.trace.schema import Values

_MAX_POINTS = 400


@dataclass
class Figures:
    loss: float
    rate: float | None
    norm: float | None


@dataclass
class Point:
    """A span of updates: their first figures, their widest gap in loss, and any stage that differs."""

    update: int
    until: int
    a: Figures | None
    b: Figures | None
    gap: float | None
    stages: set[str]

    def absorb(self, later: "Point") -> "Point":
        self.until, self.stages = later.until, self.stages | later.stages
        self.gap = max((gap for gap in (self.gap, later.gap) if gap is not None), default=None)
        return self


def _figures(run: Run) -> Figures | None:
    if not run.active:
        return None
    loss = sum(micro.loss.value for rank in run.active for micro in rank.update.micro) / len(run.active)
    rate = next(iter(run.active[0].optimizer.lr), None)
    norm = None if run.active[0].sharded else run.active[0].update.gradients.sketch[0]
    return Figures(loss, rate if isinstance(rate, int | float) else None, norm)


class Curves:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._width = 1
        self._last_common: tuple[Pair, Values, Values] | None = None

    def watch(self, context: Context, pairs: Pairs) -> None:
        update, (mine, theirs) = context.update, map(_figures, context.runs)
        current = [pair for pair in pairs.values() if pair.a.current and pair.b.current]
        if current and not context.parted:
            self._last_common = current[0], current[0].a.update.weights, current[0].b.update.weights
        stages = {name for name, differs in GRID.items() if any(map(differs, current))}
        point = Point(update, update, mine, theirs, abs(mine.loss - theirs.loss) if mine and theirs else None, stages)
        if (update - 1) % self._width:
            self.points[-1].absorb(point)
        else:
            self.points.append(point)
        if len(self.points) == _MAX_POINTS and update % self._width == 0:
            self.points = list(map(Point.absorb, self.points[::2], self.points[1::2]))
            self._width *= 2

    def finish(self, context: Context, pairs: Pairs) -> None:
        pass

    def furthest(self) -> list[Gap]:
        if self._last_common is None:
            return []
        pair, mine, theirs = self._last_common
        return [gap for gap in pair.gaps(mine, theirs, weights=True)[:10] if gap.name]
