"""Both runs' curves, and which stages differ at each update, in a bounded number of points."""

from dataclasses import dataclass

from parity.compare.runs import Run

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
    unread: bool = False
    """Whether --every has left all their weights and gradients unread."""

    def absorb(self, later: "Point") -> "Point":
        self.until, self.stages = later.until, self.stages | later.stages
        self.unread = self.unread and later.unread
        self.gap = max((gap for gap in (self.gap, later.gap) if gap is not None), default=None)
        return self


def _figures(run: Run) -> Figures | None:
    if not run.active:
        return None
    loss = sum(micro.loss.value for micro in run.micro_batches()) / len(run.active)
    rate = next(iter(run.active[0].optimizer.lr), None)
    norm = None if run.layout.sharded or run.unread else run.active[0].update.gradients.sketch[0]
    return Figures(loss, rate if isinstance(rate, int | float) else None, norm)


class Curves:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._width = 1

    def add(self, update: int, runs: tuple[Run, Run], stages: set[str]) -> None:
        mine, theirs = map(_figures, runs)
        point = Point(update, update, mine, theirs, abs(mine.loss - theirs.loss) if mine and theirs else None, stages)
        point.unread = runs[0].unread
        if (update - 1) % self._width:
            self.points[-1].absorb(point)
        else:
            self.points.append(point)
        if len(self.points) == _MAX_POINTS and update % self._width == 0:
            self.points = list(map(Point.absorb, self.points[::2], self.points[1::2]))
            self._width *= 2
