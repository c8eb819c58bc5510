"""How many ranks train, and whether they train together."""

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Run
from parity.console import plural


class OtherWorld(Evidence):
    cause = "topology"
    worlds: tuple[int, int]

    def sentence(self, a: Who, b: Who) -> str:
        return f"{a} trains on {plural(self.worlds[0], 'rank')}, and {b} on {self.worlds[1]}."


class NoGroup(Evidence):
    cause = "topology"
    processes: int

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} starts {self.processes} processes that form no group, so each trains alone."


class EachAlone(Evidence):
    cause = "topology"

    def sentence(self, a: Who, b: Who) -> str:
        return f"The processes of {self.side} do not train together: there is no DDP, and each takes all the data."


class OtherShards(Evidence):
    cause = "topology"

    def sentence(self, a: Who, b: Who) -> str:
        return f"The runs share {self.subject} among their ranks in other ways, so they cannot agree bit for bit."


def world(context: Context) -> Evidence | None:
    a, b = context.runs
    if not (a.ranks and b.ranks) or (a.world, a.ranks.keys()) == (b.world, b.ranks.keys()):
        return None
    rows: list[Row] = [["ranks in the group", a.world, b.world], ["processes that train", len(a.ranks), len(b.ranks)]]
    for run in (a, b):
        if len(run.ranks) > run.world:
            return NoGroup(len(run.ranks), side=run.who, rows=rows)
    return OtherWorld((a.world, b.world), side=a.who if a.world < b.world else b.who, rows=rows)


def shards(pair: Pair) -> Evidence | None:
    if not (pair.a.sharded or pair.b.sharded) or not (pair.a.update.tensors or pair.b.update.tensors):
        return None
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        if mine.shard != theirs.shard and (mine.layout == theirs.layout or not (mine.shard and theirs.shard)):
            row = ["part on this rank", mine.shard or "all", theirs.shard or "all"]
            return OtherShards(subject=pair.a.name(number), rows=[row])
    return None


def _acts_alone(run: Run) -> bool:
    """A group with no DDP in it, whose ranks start on the same batch: each process takes itself for the only one."""
    openers = [micro for rank in run.active for micro in rank.update.micro[:1]]
    batches = {str(micro.batch_fields() or micro.input_fields()) for micro in openers}
    return (
        len(openers) > 1
        and len(batches) == 1
        and not any("DDP" in r.start.setup or r.sharded for r in run.ranks.values())
    )


def independent_processes(pair: Pair) -> Evidence | None:
    if pair.a.updates > 1 or pair.same_gradients:
        return None
    alone = [_acts_alone(run) for run in pair.context.runs]
    if alone[0] == alone[1]:
        return None
    row = ["ranks that train together", *(1 if flag else pair.context.runs[0].world for flag in alone)]
    return EachAlone(side=pair.a.who if alone[0] else pair.b.who, rows=[row])
