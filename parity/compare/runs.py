"""A run, read one update at a time, and which of its ranks holds which part of which tensor.

Only what the records leave out, because it has not changed, is kept.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import UNSET, structs

from parity.compare.evidence import Who
from parity.console import plural, some
from parity.trace.format import Summary, unspan
from parity.trace.reader import Part, Trace, damaged
from parity.trace.schema import (
    NO_SKETCH,
    UNCHANGED,
    End,
    Evaluation,
    Event,
    Gradients,
    LoaderInfo,
    Micro,
    RankRecord,
    Saved,
    Schedule,
    Seed,
    Start,
    Tensor,
    Update,
    Value,
    Values,
)

NO_SCHEDULER = "no scheduler"
_NO_START = Start(rank=0, world=1, framework="torch", setup={}, versions={})


class ParamId(NamedTuple):
    """A parameter or buffer of a run, on whichever ranks hold it."""

    model: str
    name: str
    namesakes: int = 0
    """How many of that name its rank had shown before it."""


class TensorSpec(Tensor, kw_only=True):
    """One rank's part of a tensor."""

    id: ParamId
    number: int
    """What the records of that rank call it."""
    seen: int
    """How many updates had been made when it first showed."""

    @property
    def summary(self) -> Summary:
        """Of its starting value."""
        return int(self.digest, 16), self.sketch


class ParallelLayout:
    """A rank may hold any part of a model: all of it, a slice of each tensor, some layers or some experts."""

    def __init__(self, setups: list[dict[str, Value]]) -> None:
        self.model_parallel = any("model parallel" in setup for setup in setups)
        """Whether ranks exchange activations, so that one name may stand for another tensor on each."""
        self.tensor_parallel = self.model_parallel or any("tensor parallel" in setup for setup in setups)
        """Whether some ranks are meant to work on the same examples."""
        self.sharded = False
        """Whether any rank holds only a slice of a tensor."""
        self.parts: dict[ParamId, dict[int, TensorSpec]] = {}
        """For each tensor: the ranks that hold any of it."""

    def add(self, rank: int, tensor: TensorSpec) -> None:
        self.parts.setdefault(tensor.id, {})[rank] = tensor
        self.sharded = self.sharded or bool(tensor.shard)


@dataclass
class Optimizer:
    """The latest of everything that an optimizer's steps have told."""

    number: int = 0
    steps: int = 0
    lr: list[Value] = field(default_factory=list)
    schedule_steps: Value = NO_SCHEDULER
    kind: str = ""
    where: str | None = None
    of: int = 1
    settings: list[dict[str, Value]] = field(default_factory=list)
    schedule: Schedule | None = None
    group_of: dict[int, int] = field(default_factory=dict)
    """For each tensor that it trains, the parameter group."""
    weights: Values | None = None
    weights_before: Values | None = None
    """As its last step but one left them."""
    training: int = 0
    taken_up: int = 0
    """In a resumed run: the update of its first step."""
    events: list[Event] = field(default_factory=list)

    def take(self, update: Update) -> None:
        self.weights_before, self.weights = self.weights, update.weights
        news = structs.asdict(update.optimizer)
        if (members := news.pop("members")) is not UNSET:
            self.group_of = {number: group for group, spans in enumerate(members) for number in unspan(spans)}
        vars(self).update({name: value for name, value in news.items() if value is not UNSET})
        self.events = self.events if update.detail.events is None else update.detail.events
        self.steps += 1


class Rank:
    def __init__(self, number: int, part: Part[RankRecord], label: str, limit: int | None, after: int) -> None:
        self._limit, self._after = limit, after
        self.cut = False
        """Whether it has reached the limit of this reading."""
        self.number, self._part, self._records = number, part, iter(part)
        start = next(self._records, _NO_START)
        if not isinstance(start, Start):
            raise damaged(part.path, part.first_line, "it does not begin with a start record")
        self.start, self.who = start, Who(label, start.framework)
        self.end: End | None = None
        self.current: Update | None = None
        """None past the last update."""
        self.evaluation: Evaluation | None = None
        """The one just before the current update."""
        self.saves: list[Saved] = []
        self.updates = after
        self.trainings = [after + 1]
        """The first update of each, where one process trains several models in turn."""
        self.tensors: list[TensorSpec] = []
        self.optimizer = Optimizer()
        """The one that made the current update."""
        self.trained: set[int] = set()
        self._models: set[str] = set()
        self._names: Counter[tuple[str, str]] = Counter()
        self.seeds: list[Seed] = []
        self.own: frozenset[str] = frozenset()
        self.scaler: dict[str, Value] = {}
        self.passes: dict[str, LoaderInfo] = {}
        """The latest passes over loaders that fed training."""
        self.optimizers: dict[int, Optimizer] = {}
        self.unread = 0
        """How many updates --every has left unread..."""
        self.unread_since: dict[int, int] = {}
        """...and by optimizer, the first since its last one that was read, before the current update."""

    @property
    def update(self) -> Update:
        assert self.current, "past the last update"
        return self.current

    def leave_unread(self) -> None:
        """Forget the current update's values, so that no check holds what was read against what was not."""
        update = self.update
        update.unread, update.edited, update.buffers = True, None, None
        update.weights = Values(UNCHANGED, NO_SKETCH)
        update.gradients = Gradients(UNCHANGED, NO_SKETCH, probe=None, changed=False)
        self.optimizer.weights = self.optimizer.weights_before
        self.unread += 1
        self.unread_since.setdefault(self.optimizer.number, self.updates)

    def advance(self) -> None:
        if self.current and not self.current.unread:
            self.unread_since.pop(self.optimizer.number, None)
        self.current, self.evaluation, self.saves = None, None, []
        if self.updates == self._limit:
            self.cut = True
            self.end = next((record for record in self._records if isinstance(record, End)), self.end)
            return
        for record in self._records:
            if isinstance(record, Start) or self.end or (isinstance(record, Evaluation) and self.evaluation):
                raise damaged(self._part.path, self._part.first_line + record.n, "a record is out of its place")
            if not isinstance(record, End):
                record.update += self._after
            if isinstance(record, Evaluation):
                self.evaluation = record
                continue
            if isinstance(record, Saved):
                self.saves.append(record)
                continue
            known = len(self.tensors)
            for tensor in record.tensors:
                self._add(tensor)
            if isinstance(record, End):
                self.end = record
                continue
            self.current, self.updates = record, self.updates + 1
            self.seeds = [*self.seeds, *record.seeds][-4:]
            self.optimizer = self.optimizers.setdefault(record.optimizer.number, Optimizer())
            self.optimizer.take(record)
            if record.unread:
                self.leave_unread()
            if record.optimizer.members is not UNSET:
                self.trained.update(self.optimizer.group_of)
            self._tell_trainings_apart(known)
            self._note_details(record)
            return

    def _add(self, tensor: Tensor) -> None:
        key = tensor.model, tensor.name
        place: dict[str, Any] = {
            "id": ParamId(*key, self._names[key]),
            "number": len(self.tensors),
            "seen": self.updates,
        }
        self.tensors.append(TensorSpec(**structs.asdict(tensor) | place))
        self._names[key] += 1
        self._models.add(tensor.model)

    def _note_details(self, update: Update) -> None:
        self.own, self.scaler = frozenset(update.detail.own or self.own), update.detail.scaler or self.scaler
        for batch in (batch for micro in update.micro for batch in micro.batches):
            if batch.detail and batch.detail.opens:
                self.passes = dict([*self.passes.items(), (batch.source, batch.detail.opens)][-8:])

    def loader(self) -> LoaderInfo | None:
        """The one that feeds the current update."""
        return next((self.passes.get(batch.source) for micro in self.update.micro for batch in micro.batches), None)

    def _tell_trainings_apart(self, known: int) -> None:
        """A training begins with a new optimizer for tensors that are all new, unless an earlier one goes on."""
        optimizer = self.optimizer
        if optimizer.steps == 1:
            if self.updates > self._after + 1 and min(optimizer.group_of, default=-1) >= known:
                self.trainings.append(self.updates)
            optimizer.training = len(self.trainings)
        del self.trainings[optimizer.training :]

    @property
    def went_on(self) -> bool:
        """Whether it made more updates than this reading took."""
        return self.cut and self.end is not None and self.end.updates + self._after > self.updates

    def final_values(self) -> dict[int, Summary]:
        """Ask once it has been read to its end."""
        return self.end.weights.detail.summaries() if self.end and self.end.weights.detail else {}

    def unchanged(self) -> set[int]:
        """The tensors that end as they began."""
        final = self.final_values()
        return {
            each.number for each in self.tensors if each.number in final and final[each.number][0] == each.summary[0]
        }

    def name(self, number: int) -> str:
        tensor = self.tensors[number]
        several = len(self._models) > 1
        return f"{tensor.model}.{tensor.name}" if several and tensor.model else tensor.name

    def at(self, what: str, line: str | None) -> list[str]:
        """A line of the user's code, for `Evidence.where`."""
        return [f"{self.who} {what} at {line}"] if line else []

    def seeded_at(self) -> list[str]:
        lines = (self.at(f"seeds torch with {seed.seed}", seed.where) for seed in self.seeds[-2:])
        return list(dict.fromkeys(line for found in lines for line in found))


class Run:
    def __init__(self, trace: Trace, label: str | None = None, limit: int | None = None, after: int = 0) -> None:
        """Its updates are numbered on from `after`. Whatever follows update `limit` is passed over."""
        self.trace, self.label, self.after = trace, label or trace.manifest.label, after
        self.ranks = {number: Rank(number, part, self.label, limit, after) for number, part in trace.ranks.items()}
        self.first = next(iter(self.ranks.values()), None)
        self.who = self.first.who if self.first else Who(self.label)
        self.setup = self.first.start.setup if self.first else {}
        self.layout = ParallelLayout([rank.start.setup for rank in self.ranks.values()])
        self.world = max((rank.start.world for rank in self.ranks.values()), default=0)
        self.active: list[Rank] = []
        """The ranks that have a current update."""
        self.synced: bool | None = None
        """Whether they applied the same gradients in it; None on one rank."""
        self.same_backward = True
        """Whether their last backward passes left the same gradients."""
        self.early_evaluations: list[Evaluation] = []
        self.early_saves: list[Saved] = []
        """Those before the first update."""
        self.trained = False
        self.not_finite: int | None = None
        """The first update with a NaN or an infinity in the loss or the weights."""

    def advance(self) -> bool:
        """Move every rank on to its next update. Returns whether any has one."""
        begins = self.updates == self.after
        for rank in self.ranks.values():
            known = len(rank.tensors)
            rank.advance()
            for tensor in rank.tensors[known:]:
                self.layout.add(rank.number, tensor)
        if begins and not (self.early_evaluations or self.early_saves):
            self.early_evaluations = self.evaluations
            self.early_saves = [saved for rank in self.ranks.values() for saved in rank.saves]
        self.active = [rank for rank in self.ranks.values() if rank.current]
        if self.unread:  # Ranks may differ in that, where each has optimizers of its own.
            self.leave_unread()
        updates = [rank.update for rank in self.active]
        self.synced = self.odd_rank([update.gradients for update in updates]) is None if len(updates) > 1 else None
        raw = (update.micro[-1].raw if update.micro else None for update in updates)
        self.same_backward = len({each and each.digest for each in raw}) <= 1
        for update in updates:
            self.trained = self.trained or update.weights.digest != UNCHANGED
            losses = [] if update.skipped else [micro.loss.value for micro in update.micro]
            if self.not_finite is None and not all(map(math.isfinite, (update.weights.sketch[0], *losses))):
                self.not_finite = update.update
        for rank in self.ranks.values() if not updates else ():
            if rank.unread_since and not rank.cut:  # Only its end shows what the last updates did.
                final = {number: summary for number, summary in rank.final_values().items() if number in rank.trained}
                self.trained = self.trained or bool(final.keys() - rank.unchanged())
                if not all(math.isfinite(sketch[0]) for _, sketch in final.values()):
                    self.not_finite = self.not_finite or rank.updates
        return bool(updates)

    def leave_unread(self) -> None:
        self.synced = None
        for rank in self.active:
            if not rank.update.unread:
                rank.leave_unread()

    @property
    def unread(self) -> bool:
        """Whether --every has left the current update unread."""
        return any(rank.update.unread for rank in self.active)

    @property
    def unread_since(self) -> int | None:
        """The first update whose step nothing that was read later has vouched for."""
        return min((update for rank in self.ranks.values() for update in rank.unread_since.values()), default=None)

    @property
    def updates_read(self) -> int | None:
        """Those whose weights and gradients were read. None if that is all of them."""
        unread = max((rank.unread for rank in self.ranks.values()), default=0)
        return self.updates - unread if unread else None

    def read_to_the_end(self) -> "Run":
        while self.advance():
            pass
        return self

    def name(self, tensor: ParamId) -> str:
        holders = self.layout.parts.get(tensor, {})
        return next((self.ranks[rank].name(part.number) for rank, part in holders.items()), tensor.name)

    def micro_batches(self) -> Iterator[Micro]:
        """Of the current update, on all ranks."""
        return (micro for rank in self.active for micro in rank.update.micro)

    def odd_rank(self, stages: list[Values]) -> tuple[Rank, Rank] | None:
        """Given a stage of each active rank: one whose copy of a tensor, or of a shard, differs from another's."""
        ranks = list(zip(self.active, stages, strict=True))
        if not (self.layout.sharded or self.layout.model_parallel):
            return next(((rank, self.active[0]) for rank, stage in ranks if stage.digest != stages[0].digest), None)
        holders: dict[tuple[ParamId, str, str], tuple[int, Rank]] = {}
        for rank, stage in ranks:
            for number, (digest, _) in stage.detail.summaries().items() if stage.detail else ():
                tensor = rank.tensors[number]
                # Replicas are then known by their start, which for a vector is often just ones or zeros.
                start = tensor.digest if self.layout.model_parallel else ""
                judged = tensor.shard or not self.layout.tensor_parallel or stage is rank.update.weights
                if judged and not (start and ("," not in tensor.layout or not tensor.sketch[0])):
                    first = holders.setdefault((tensor.id, tensor.shard, start), (digest, rank))
                    if first[0] != digest:
                        return rank, first[1]
        return None

    @property
    def updates(self) -> int:
        return max((rank.updates for rank in self.ranks.values()), default=0)

    @property
    def evaluations(self) -> list[Evaluation]:
        return [rank.evaluation for rank in self.ranks.values() if rank.evaluation]

    @property
    def ends(self) -> list[End]:
        return [rank.end for rank in self.ranks.values() if rank.end]

    @property
    def stopped(self) -> bool:
        """Whether `--max-steps` ended the script."""
        return self.cut or any(end.ending == "stopped" for end in self.ends)

    @property
    def cut(self) -> bool:
        """Whether every rank has reached the limit of this reading."""
        return len(self.ranks) >= max(self.world, 1) and all(rank.cut for rank in self.ranks.values())

    @property
    def halted(self) -> bool:
        """Whether the launcher ended the script because it had already diverged."""
        return self.trace.manifest.status == "halted" and not self.cut

    @property
    def versions(self) -> dict[str, str]:
        return {name: v for rank in self.ranks.values() for name, v in (rank.end or rank.start).versions.items()}

    def blind_spots(self) -> list[str]:
        # A process that could not be observed may only seem idle.
        idle = [record for part in self.trace.idle for record in part if isinstance(record, End)]
        spots = {spot for end in (*self.ends, *idle) for spot in end.blind}.union(self.trace.manifest.blind)
        if self.trace.extra:
            spots.add("several processes that trained as the same rank")
        return sorted(spots)

    def problem(self) -> str | None:
        """Why this trace cannot vouch for its run. Ask once it has been read to the end."""
        manifest = self.trace.manifest
        if manifest.leftovers:
            return f"read {some(manifest.leftovers)}, which an earlier start wrote, so it did not begin afresh"
        if manifest.status not in ("finished", "halted") and not self.cut:
            return manifest.failure or "was still running, or its launcher was killed"
        if spots := self.blind_spots():
            return f"could not be observed in full: {'; '.join(spots)}"
        if self.halted or self.cut:
            return None
        if not self.ranks and not self.trace.idle:
            return (
                "called no torch model that Parity saw. One in another runtime, such as ONNX Runtime, is not seen.\n"
                "If it does call one, the recorder did not get in: "
                "a wrapper that sets PYTHONPATH must keep what is in it, and Python must run without -I, -E or -S. "
                "A scheduler must pass PYTHONPATH and the PARITY_ variables on to its ranks, which must share the "
                "run folder and Parity's cache: see docs/clusters.md"
            )
        if not self.ranks and not all(any(isinstance(each, End) for each in part) for part in self.trace.idle):
            return "has a trace that is cut short before the first update"
        if missing := sorted({*range(self.world), *manifest.ranks} - self.ranks.keys()):
            return f"has no trace of rank {', '.join(map(str, missing[:8]))}"
        for rank in self.ranks.values():
            if not rank.end:
                return f"has a trace that is cut short on rank {rank.number}, after {plural(rank.updates, 'update')}"
            if rank.end.ending not in ("finished", "stopped"):
                return f"failed on rank {rank.number} with {rank.end.ending}"
        if sum(1 for _ in self.trace.metrics or ()) != manifest.metrics:
            return "has a trace whose metrics are cut short"
        return None

    def tell(self, problem: str) -> str:
        """A problem as a sentence. A failure is quoted as it came, since it may end on a log's path."""
        quoted = problem == self.trace.manifest.failure and self.trace.log is not None
        return f"{self.label} {problem}" if quoted else f"{self.label} {problem.rstrip('.')}."

    def updates_of(self, rank: int) -> Iterator[Update]:
        """Read afresh from the start."""
        return (record for record in self.trace.ranks.get(rank, ()) if isinstance(record, Update))

    def last_metrics(self) -> dict[str, float]:
        latest: dict[str, float] = {}
        for record in self.trace.metrics or ():
            latest.update(record.numbers)
        return dict(deque(((name, value) for name, value in latest.items() if name != "update"), maxlen=64))
