"""An update's global batch: its parts on each rank, and how to cut it into another run's parts."""

import struct
from dataclasses import dataclass
from itertools import groupby

from parity.compare.runs import Rank, Run
from parity.trace.balance import leading, shape
from parity.trace.plan import Share
from parity.trace.schema import Batch, BatchDetail, Micro


@dataclass(frozen=True)
class Part:
    """A loader's batch, or what a model is given in one micro-batch."""

    rank: int
    name: str
    examples: int
    row: tuple[int, ...]
    """The shape of one example, in the first field."""
    batch: Batch | None = None


def _loaded(rank: Rank, slot: int) -> list[Part]:
    batches = [micro.batches[slot] for micro in rank.update.micro if len(micro.batches) > slot]
    rows = [tuple(shape(batch.fields[0].layout)[1:]) if batch.fields else () for batch in batches]
    return [Part(rank.number, batch.key, batch.examples, row, batch) for batch, row in zip(batches, rows, strict=True)]


def _inline(rank: Rank) -> list[Part]:
    parts = []
    for place, micro in enumerate(rank.update.micro, 1):
        if layout := next((field.layout for field in micro.input_fields() if leading(field.layout)), None):
            parts.append(Part(rank.number, f"{rank.updates}-{place}", leading(layout), tuple(shape(layout)[1:])))
    return parts


def groups(run: Run, loaded: bool) -> list[list[Rank]]:
    """The ranks that have the same data, as under tensor parallelism."""

    def fields(micro: Micro) -> list[str]:
        return [field.digest for field in (micro.batch_fields() if loaded else micro.input_fields())]

    found: dict[str, list[Rank]] = {}
    for rank in run.active:
        digests = [digest for micro in rank.update.micro for digest in fields(micro)]
        if digests or not (loaded and run.layout.model_parallel):
            found.setdefault(str(digests or rank.number), []).append(rank)
    return list(found.values())


class BatchParts:
    def __init__(self, run: Run, slot: int | None) -> None:
        """`slot` says which of a micro-batch's loaders. Without one, the parts are the models' inputs."""
        self.run, self.groups = run, groups(run, slot is not None)
        self.by_rank = {rank.number: _inline(rank) if slot is None else _loaded(rank, slot) for rank in run.active}
        self.parts = [part for group in self.groups for part in self.by_rank[group[0].number]]
        self.size = sum(part.examples for part in self.parts)

    def __str__(self) -> str:
        own = self.by_rank[self.groups[0][0].number]
        if len({part.examples for part in self.parts}) != 1 or len(self.parts) != len(own) * len(self.groups):
            return " + ".join(str(part.examples) for part in self.parts[:16])
        return f"{len(self.groups)} x {len(own)} x {own[0].examples}"

    @property
    def of(self) -> int | None:
        return self.parts[0].batch.of if self.parts and self.parts[0].batch else None

    @property
    def repeats(self) -> bool:
        """Whether all ranks take the same indices, whatever an augmentation then makes of them."""
        taken = {str([p.batch and p.batch.indices for p in parts]) for parts in self.by_rank.values() if parts}
        return len(self.by_rank) > 1 and (len(self.groups) == 1 or (len(taken) == 1 and self.of is not None))

    def resharded_for(self, other: "BatchParts") -> dict[int, dict[str, list[Share]]]:
        """For each of the other's ranks and parts, its examples here. They keep their order."""
        examples = iter([(part, row) for part in self.parts for row in range(part.examples)])
        resharded: dict[int, dict[str, list[Share]]] = {}
        for group in other.groups:
            for place, wanted in enumerate(other.by_rank[group[0].number]):
                taken = [next(examples) for _ in range(wanted.examples)]
                runs = [list(rows) for _, rows in groupby(taken, lambda each: id(each[0]))]
                shares = [(p.rank, p.name, row, row + len(rows), p.examples) for rows in runs for p, row in rows[:1]]
                for rank in group:
                    resharded.setdefault(rank.number, {})[other.by_rank[rank.number][place].name] = shares
        return resharded

    def as_one_batch(self, indexed: bool) -> Batch:
        """With its examples sorted, since their order inside an update depends on the layout."""
        batches = [part.batch for part in self.parts if part.batch]
        digests = [digest for batch in batches for digest in batch.example_digests()]
        indices = [index for batch in batches for index in batch.sampled()] if indexed else []
        if len(indices) == len(digests):
            digests = [digest for _, digest in sorted(zip(indices, digests, strict=True))]
        labels = map(b"".join, zip(*(batch.detail.labels for batch in batches if batch.detail), strict=False))
        packed = struct.pack(f"<{len(digests)}Q", *(digests if indices else sorted(digests)))
        detail = BatchDetail(batches[0].key, sorted(indices), packed, list(labels))
        return Batch(self.size, self.of if indexed else None, [], detail=detail)
