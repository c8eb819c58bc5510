"""What has happened since the last update."""

from __future__ import annotations

from ...trace.format import MAX_MICRO_BATCHES, Record, Summary, hexed
from ..digest.digests import combine, of_text
from ..digest.transfers import Later, now
from .optimizers import Watched


def _digests(micro: Record) -> tuple[int, int]:
    """Of the data that a micro-batch's models were given, and of its loss."""
    inputs = micro["batches"][0]["fields"] if micro.get("inputs") == "batch" else micro.get("inputs", [])
    return of_text([field[2] for field in inputs[:1]] + [micro["loss"].get("target")]), int(micro["loss"]["digest"], 16)


class Window:
    def __init__(self) -> None:
        self.micros: list[Record] = []
        self.seeds: list[Record] = []
        self.edited: Later[str | None] = now(None)
        self.clip: Record | None = None
        self.probes: dict[int, Later[str | None]] = {}
        """By optimizer: a sample of its gradients, as the last backward pass left them."""
        self.step: Record = {}
        self.detail: Record = {}
        self.inside_backward: list[Watched] = []
        self.gradients_so_far: dict[int, Summary] = {}
        self._later = self._later_data = self._later_losses = 0

    def add(self, micro: Record) -> None:
        if self.clip:
            self.detail["clipped_early"] = self.clip["where"] or ""
        self.clip = None
        if len(self.micros) < MAX_MICRO_BATCHES:
            self.micros.append(micro)
            return
        data, loss = _digests(micro)
        self._later += 1
        self._later_data, self._later_losses = combine(self._later_data, data), combine(self._later_losses, loss)

    def later(self) -> Record | None:
        """The micro-batches that are past the limit, as one."""
        if not self._later:
            return None
        return {"count": self._later, "data": hexed(self._later_data), "losses": hexed(self._later_losses)}

    def unused(self) -> Record | None:
        """At exit: the backward passes that no step has followed, as a saliency map's are."""
        if not self.micros:
            return None
        outputs = [[micro["loss"]["digest"], micro.get("last")] for micro in self.micros]
        return {
            "count": len(self.micros) + self._later,
            "digest": hexed(combine(of_text(outputs), self._later_losses)),
            "loss": sum(abs(micro["loss"]["value"]) for micro in self.micros),
        }
