"""The shape of a run: whether it starts afresh, how its ranks work together, and how it ends."""

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Row, found
from parity.compare.pairs import Pair
from parity.compare.runs import Run


def leftovers(context: Context) -> Evidence | None:
    for run in context.runs:
        if files := run.trace.manifest.leftovers:
            return found("leftover-files", "read", files=files, side=run.who, subject=files[0])
    return None


def world(context: Context) -> Evidence | None:
    a, b = context.runs
    if not (a.ranks and b.ranks) or (a.world, a.ranks.keys()) == (b.world, b.ranks.keys()):
        return None
    rows: list[Row] = [["ranks in the group", a.world, b.world], ["processes that train", len(a.ranks), len(b.ranks)]]
    for run in (a, b):
        if len(run.ranks) > run.world:
            return found("topology", "no-group", processes=len(run.ranks), side=run.who, rows=rows)
    return found("topology", "world-size", side=a.who if a.world < b.world else b.who, rows=rows)


def shards(pair: Pair) -> Evidence | None:
    if not any(run.layout.sharded for run in pair.context.runs) or not (pair.a.update.tensors or pair.b.update.tensors):
        return None
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        if mine.shard != theirs.shard and (mine.layout == theirs.layout or not (mine.shard and theirs.shard)):
            row = ["part on this rank", mine.shard or "all", theirs.shard or "all"]
            return found("topology", "shards", subject=pair.a.name(number), rows=[row])
    return None


def _acts_alone(run: Run) -> bool:
    """A group with no DDP in it, whose ranks start on the same batch: each process takes itself for the only one."""
    openers = [micro for rank in run.active for micro in rank.update.micro[:1]]
    batches = {str(micro.batch_fields() or micro.input_fields()) for micro in openers}
    together = run.layout.sharded or any("DDP" in rank.start.setup for rank in run.ranks.values())
    return len(openers) > 1 and len(batches) == 1 and not together


def independent_processes(pair: Pair) -> Evidence | None:
    if pair.a.updates > 1 or pair.same_gradients:
        return None
    alone = [_acts_alone(run) for run in pair.context.runs]
    if alone[0] == alone[1]:
        return None
    row = ["ranks that train together", *(1 if flag else pair.context.runs[0].world for flag in alone)]
    return found("topology", "each-alone", side=pair.a.who if alone[0] else pair.b.who, rows=[row])


def finite(pair: Pair) -> Evidence | None:
    lost = [run.who for run in pair.context.runs if run.not_finite]
    return found("loss", "not-finite", side=lost[0]) if len(lost) == 1 else None


def length(context: Context) -> Evidence | None:
    if context.parted is None or context.epochs_parted:
        return None
    (update, rank), (a, b) = context.parted, context.runs
    counts = [run.ranks[rank].updates if rank in run.ranks else 0 for run in (a, b)]
    short, long = (a, b) if counts[0] < counts[1] else (b, a)
    return found(
        "run-length",
        "shorter",
        updates=min(counts),
        stopped=short.stopped,
        seen=bool(short.ranks),
        passes_left=short.ends[0].backward_passes_left if short.ends else 0,
        longer=long.who,
        longer_updates=None if long.halted else max(counts),
        side=short.who,
        rows=[["updates", *counts]],
        update=update,
        rank=rank,
    )
