"""Both runs' curves, and which stages differ at each update, in a bounded number of points."""

from typing import Any

from parity.compare.micro import agree, batch_fields, input_fields
from parity.compare.runs import Rank, Run
from parity.trace.format import Record

STAGES = ("batch", "mode", "random state", "forward", "loss", "gradients", "learning rate", "weights")
_MAX_POINTS = 400


def _differing_stages(a: Rank, b: Rank) -> set[str]:
    stages = {name for name in ("gradients", "weights") if a.update[name]["digest"] != b.update[name]["digest"]}
    if set(a.optimizer["lr"]) != set(b.optimizer["lr"]):
        stages.add("learning rate")
    if len(a.update["micro"]) != len(b.update["micro"]):
        stages.add("loss")
    for x, y in zip(a.update["micro"], b.update["micro"], strict=False):
        if x == y:
            continue
        modes = [("eval" in micro.get("modes", ()), micro.get("autocast")) for micro in (x, y)]
        differs = {
            "batch": not agree(batch_fields(x), batch_fields(y))
            or not (batch_fields(x) or agree(input_fields(x), input_fields(y))),
            "mode": modes[0] != modes[1],
            "random state": x.get("rng") != y.get("rng"),
            "forward": x.get("last") != y.get("last"),
            "loss": x["loss"]["digest"] != y["loss"]["digest"],
        }
        stages.update(name for name, flag in differs.items() if flag)
    return stages


def _values(run: Run) -> Record | None:
    ranks = [rank for rank in run.ranks.values() if rank.update]
    if not ranks:
        return None
    rate = next(iter(ranks[0].optimizer["lr"]), None)
    return {
        "loss": sum(micro["loss"]["value"] for rank in ranks for micro in rank.update["micro"]) / len(ranks),
        "rate": rate if isinstance(rate, int | float) else None,
        "norm": ranks[0].update["gradients"]["sketch"][0],
    }


class Curves:
    def __init__(self) -> None:
        self.points: list[dict[str, Any]] = []
        self.width = 1

    def add(self, update: int, a: Run, b: Run) -> None:
        mine, theirs = _values(a), _values(b)
        pairs = [
            (rank, b.ranks[n]) for n, rank in a.ranks.items() if rank.update and n in b.ranks and b.ranks[n].update
        ]
        stages = {stage for pair in pairs for stage in _differing_stages(*pair)}
        gap = abs(mine["loss"] - theirs["loss"]) if mine and theirs else None
        point = {"update": update, "until": update, "a": mine, "b": theirs, "gap": gap, "stages": stages}
        if (update - 1) % self.width:
            _merge(self.points[-1], point)
        else:
            self.points.append(point)
        if len(self.points) == _MAX_POINTS and update % self.width == 0:
            self.points = [_merge(*two) for two in zip(self.points[::2], self.points[1::2], strict=True)]
            self.width *= 2


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """A point stands for a span of updates: it has their first values, their widest gap, and any stage that differs."""
    gaps = [point["gap"] for point in (first, second) if point["gap"] is not None]
    first.update(until=second["until"], gap=max(gaps, default=None), stages=first["stages"] | second["stages"])
    return first
