"""Walks a trace one update at a time, keeping only what the records leave out because it has not changed."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from parity.console import plural
from parity.trace.format import Record, unpack_digests, unspan
from parity.trace.reader import Part, Trace

UNCHANGED = "0" * 16
"""The joint digest of tensors that all still have their starting values."""


class Rank:
    def __init__(self, number: int, part: Part, label: str) -> None:
        self.number, self.label, self._records = number, label, iter(part)
        self.start: Record = next(self._records, {})
        self.end: Record = {}
        self.update: Record = {}
        """The current update; empty past the last."""
        self.evaluation: Record = {}
        """The evaluation just before it."""
        self.updates = 0
        self.tensors: list[Record] = []
        self.optimizer: Record = {}
        """The one that made the current update."""
        self.trained: set[int] = set()
        self.seeds: list[Record] = []
        self.framework: str = self.start.get("framework", "torch")
        self._optimizers: dict[int, Record] = {}

    def advance(self) -> None:
        self.update, self.evaluation = {}, {}
        for record in self._records:
            if record["kind"] == "evaluation":
                self.evaluation = record
                continue
            self.tensors += [tensor | {"seen": self.updates} for tensor in record.get("tensors", ())]
            if record["kind"] == "end":
                self.end = record
                continue
            self.update, self.updates = record, self.updates + 1
            self.seeds = [*self.seeds, *record["seeds"]][-4:] if "seeds" in record else self.seeds
            news = record["optimizer"]
            self.optimizer = self._optimizers.setdefault(news["number"], {"steps": 0})
            self.optimizer.update(news, steps=self.optimizer["steps"] + 1)
            if "members" in news:
                self.optimizer["group_of"] = {
                    n: group for group, spans in enumerate(news["members"]) for n in unspan(spans)
                }
                self.trained.update(self.optimizer["group_of"])
            return

    def name(self, number: int) -> str:
        tensor = self.tensors[number]
        several = len({tensor["model"] for tensor in self.tensors}) > 1
        return f"{tensor['model']}.{tensor['name']}" if several and tensor["model"] else str(tensor["name"])

    def at(self, what: str, line: str | None) -> list[str]:
        """A line of the user's code, for `Finding.where`."""
        return [f"{self.label} {what} at {line}"] if line else []

    def seeded_at(self) -> list[str]:
        lines = (self.at(f"seeds torch with {seed['seed']}", seed.get("where")) for seed in self.seeds[-2:])
        return list(dict.fromkeys(line for found in lines for line in found))


class Run:
    def __init__(self, trace: Trace, label: str | None = None) -> None:
        self.trace, self.label = trace, label or trace.manifest["label"]
        self.ranks = {number: Rank(number, part, self.label) for number, part in trace.ranks.items()}
        self.first = next(iter(self.ranks.values()), None)
        self.world: int = max((rank.start.get("world", 1) for rank in self.ranks.values()), default=0)
        self.trained = False
        self.not_finite: int | None = None
        """The first update with a NaN or an infinity in the loss or the weights."""

    def advance(self) -> bool:
        """Move every rank on to its next update. Returns whether any has one."""
        for rank in self.ranks.values():
            rank.advance()
            if update := rank.update:
                self.trained = self.trained or update["weights"]["digest"] != UNCHANGED
                losses = [] if "skipped" in update else [micro["loss"]["value"] for micro in update["micro"]]
                if self.not_finite is None and any(
                    value - value for value in (update["weights"]["sketch"][0], *losses)
                ):
                    self.not_finite = update["update"]
        return any(rank.update for rank in self.ranks.values())

    @property
    def updates(self) -> int:
        return max((rank.updates for rank in self.ranks.values()), default=0)

    @property
    def stopped(self) -> bool:
        """Whether `--max-steps` ended the script."""
        return any(rank.end.get("ending") == "stopped" for rank in self.ranks.values())

    @property
    def halted(self) -> bool:
        """Whether the launcher ended the script because it had already diverged."""
        return bool(self.trace.manifest["status"] == "halted")

    @property
    def versions(self) -> dict[str, str]:
        return {
            name: v for rank in self.ranks.values() for name, v in (rank.end or rank.start).get("versions", {}).items()
        }

    def synced(self) -> bool | None:
        """Whether the ranks applied the same gradients in this update; None on one rank."""
        digests = [rank.update["gradients"]["digest"] for rank in self.ranks.values() if rank.update]
        return len(set(digests)) == 1 if len(digests) > 1 else None

    def blind_spots(self) -> list[str]:
        spots = {spot for rank in self.ranks.values() for spot in rank.end.get("blind", ())}
        spots.update(self.trace.manifest.get("blind", ()))
        # A process that could not be observed may only seem idle.
        spots.update(spot for part in self.trace.idle for record in part for spot in record.get("blind", ()))
        if self.trace.extra:
            spots.add("several processes that trained as the same rank")
        return sorted(spots)

    def problem(self) -> str | None:
        """Why this trace cannot vouch for its run. Ask once it has been read to the end."""
        manifest = self.trace.manifest
        if manifest["status"] not in ("finished", "halted"):
            return str(manifest.get("failure", "was still running, or its launcher was killed"))
        if spots := self.blind_spots():
            return f"could not be observed in full: {'; '.join(spots)}"
        if self.halted:
            return None
        if missing := sorted({*range(self.world), *manifest["ranks"]} - self.ranks.keys()):
            return f"has no trace of rank {', '.join(map(str, missing[:8]))}"
        for rank in self.ranks.values():
            if not rank.end:
                return f"has a trace that is cut short on rank {rank.number}, after {plural(rank.updates, 'update')}"
            if rank.end["ending"] not in ("finished", "stopped"):
                return f"failed on rank {rank.number} with {rank.end['ending']}"
        if sum(1 for _ in self.trace.metrics or ()) != manifest["metrics"]:
            return "has a trace whose metrics are cut short"
        return None

    def examples(self) -> Iterator[int]:
        """The digest of every example that any rank trained on, read afresh from the start."""
        for part in self.trace.ranks.values():
            for record in part:
                for micro in record.get("micro", ()):
                    yield from examples_of(micro) or ()

    def last_metrics(self) -> dict[str, Any]:
        latest: dict[str, Any] = {}
        for record in self.trace.metrics or ():
            latest.update(record["numbers"])
        return dict(deque(((name, value) for name, value in latest.items() if name != "update"), maxlen=64))


def advance_both(a: Run, b: Run) -> bool:
    """Returns whether either has another update."""
    return a.advance() | b.advance()


def examples_of(micro: Record) -> list[int] | None:
    """None where the trace has only its summary level."""
    if "detail" not in micro:
        return None
    details = [batch["detail"] for batch in micro["batches"]] or [micro["detail"]]
    return [digest for detail in details for digest in unpack_digests(detail.get("examples", ""))]
