"""From two runs that were each left to themselves, works out what the second must be given to follow the first."""

from dataclasses import dataclass, field
from typing import Any

from parity.compare import luck, start
from parity.compare.fixes import fix
from parity.compare.gradients import gradient_sync
from parity.compare.micro import agree, batch_fields
from parity.compare.numbers import Tolerance
from parity.compare.pair import Pair, Shared
from parity.compare.result import Finding
from parity.compare.runs import Rank, Run, advance_both
from parity.trace.format import Record, unpack_digests
from parity.trace.reader import Trace


@dataclass
class Alignment:
    scripts: dict[int, Record] = field(default_factory=dict)
    """For each rank: which taped tensors and batches stand for which of its own."""
    findings: list[Finding] = field(default_factory=list)
    neutralised: dict[str, Record] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    obstacle: str | None = None
    """Why the second run cannot follow the first."""
    by_content: bool = False
    in_step_until: float = float("inf")
    """The last update at which both runs are in the same epoch."""

    def neutralise(self, cause: str, update: int, evidence: str) -> None:
        self.neutralised.setdefault(cause, {"cause": cause, "update": update, "evidence": evidence})


def align(a: Trace, b: Trace, labels: tuple[str, str]) -> Alignment:
    runs = Run(a, labels[0]), Run(b, labels[1])
    shared, result = Shared(runs, Tolerance()), Alignment()
    pairs = {n: Pair(rank, runs[1].ranks[n], shared) for n, rank in runs[0].ranks.items()}
    result.scripts = {n: {"batches": {}, "window_lengths": [], "other_mode": [], "raw_gradients": True} for n in pairs}
    updates: list[dict[int, list[Record]]] = [{n: [] for n in pairs} for _ in runs]
    more = True
    while more:
        more = advance_both(*runs)
        _align_evaluation(result, pairs)
        for n, pair in pairs.items():
            for side, rank in zip(updates, pair.sides, strict=True):
                side[n] += [rank.update] if rank.update else []
            if pair.a.update and pair.b.update:
                _align_update(result, pair, result.scripts[n])
    for n, pair in pairs.items():
        result.scripts[n]["tensors"] = {theirs: mine for mine, theirs in pair.tensors.items()}
        _check_tensors(result, pair)
    epochs = [luck.epochs_of(side, run.stopped) for side, run in zip(updates, runs, strict=True)]
    _check_epochs(result, epochs, runs)
    repeats = [luck.repeated_randomness(next(iter(side.values()))) for side in updates]
    if bool(repeats[0]) != bool(repeats[1]):
        run = runs[bool(repeats[1])]
        evidence = f"{run.label} returns to a random state that it has used before, so it repeats its dropout masks."
        where = run.first.seeded_at() if run.first else []
        update = repeats[0] or repeats[1] or 1
        result.findings.append(Finding("rng", evidence, "seed once, not inside the loop.", update, where=where))
    return result


def _align_update(result: Alignment, pair: Pair, script: Record) -> None:
    a, b = pair.sides
    script["window_lengths"].append(len(b.update["micro"]))
    if len({rank.update["gradients"]["probe"] for rank in pair.shared.runs[0].ranks.values() if rank.update}) > 1:
        script["raw_gradients"] = False  # The first run averages by hand, after backward, or not at all.
    if finding := gradient_sync(pair):
        finding.update = a.updates
        result.findings.append(finding)
    for side, other, number in start.unpaired(pair)[:1]:
        result.obstacle = result.obstacle or (
            f"the parameters cannot be matched: {side.label} trains {side.name(number)} "
            f"({side.tensors[number]['layout']}), and {other.label} has nothing like it"
        )
    for mine, theirs in zip(a.update["micro"], b.update["micro"], strict=False):
        if "calls" not in mine or "calls" not in theirs:
            continue
        if ("eval" in mine["modes"]) != ("eval" in theirs["modes"]):
            script["other_mode"].append(a.updates)
        if mine["rng"] and theirs["rng"] and mine["rng"] != theirs["rng"]:
            result.neutralise("rng", a.updates, "another random state, and so other dropout masks")
        if len(mine["batches"]) == len(theirs["batches"]):
            script["batches"].update(_keys(mine["batches"], theirs["batches"]))
            if not agree(batch_fields(mine), batch_fields(theirs)):
                result.neutralise("data-order", a.updates, "another order of examples, or another deal to ranks")


def _keys(mine: list[Record], theirs: list[Record]) -> dict[str, str]:
    return {y["detail"]["key"]: x["detail"]["key"] for x, y in zip(mine, theirs, strict=True)}


def _evaluated(batches: list[Record]) -> tuple[set[Any], set[int]]:
    indices = {(batch["of"], index) for batch in batches for index in batch["detail"]["indices"] or ()}
    return indices, {digest for batch in batches for digest in unpack_digests(batch["detail"]["examples"])}


def _align_evaluation(result: Alignment, pairs: dict[int, Pair]) -> None:
    listed = {
        n: [side.evaluation.get("detail", {}).get("batches", []) for side in pair.sides] for n, pair in pairs.items()
    }
    mine, theirs = ([batch for sides in listed.values() for batch in sides[side]] for side in (0, 1))
    update = max(side.evaluation.get("update", 0) for pair in pairs.values() for side in pair.sides)
    if not (mine and theirs and update):
        return
    (indices_a, examples_a), (indices_b, examples_b) = _evaluated(mine), _evaluated(theirs)
    if examples_a != examples_b and (not indices_a or indices_a != indices_b):
        rows = [["distinct examples", len(indices_a or examples_a), len(indices_b or examples_b)]]
        evidence = "After this update the runs evaluate other examples."
        result.findings.append(Finding("evaluation", evidence, fix("evaluation"), update, values=rows))
    elif all(len(x) == len(y) for x, y in listed.values()):
        for n, sides in listed.items():
            result.scripts[n]["batches"].update(_keys(*sides))
            result.scripts[n].setdefault("same_examples", []).extend([update] * (examples_a == examples_b))


def _is_a_copy(tensor: Record, side: Rank) -> bool:
    """As a target network's weights are of the model's own."""
    return any(other["digest"] == tensor["digest"] and "loaded" not in other for other in side.tensors)


def _check_tensors(result: Alignment, pair: Pair) -> None:
    a, b = pair.sides
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        if mine["digest"] == theirs["digest"] or mine["kind"] == "cache":
            continue
        if mine["seen"] and mine["kind"] == "parameter" and number not in a.trained:
            text = f"how {mine['model']} got its weights, since it first shows itself after training has begun"
            result.unchecked += [text] * (text not in result.unchecked)
            continue
        if mine["layout"].partition("[")[2] != theirs["layout"].partition("[")[2]:
            result.obstacle = result.obstacle or (
                f"the parameters cannot be matched: {a.name(number)} is {mine['layout']} in {a.label}, "
                f"and {theirs['layout']} in {b.label}"
            )
        elif ("loaded" in mine) != ("loaded" in theirs):
            loads, draws = (a, b) if "loaded" in mine else (b, a)
            evidence = (
                f"{loads.label} loads {a.name(number)} from a state dict, and {draws.label} leaves it as it was built."
            )
            advice = "load the same weights, and check the keys that load_state_dict reports as missing."
            result.findings.append(Finding("initial-weights", evidence, advice, subject=a.name(number)))
        elif "loaded" in mine and not any(_is_a_copy(tensor, side) for tensor, side in ((mine, a), (theirs, b))):
            evidence = f"Both runs load {a.name(number)} from a state dict, and get other values."
            result.findings.append(
                Finding("initial-weights", evidence, "load the same weights.", subject=a.name(number))
            )
        else:
            result.neutralise("initial-weights", 1, "another draw of the starting weights")


def _check_epochs(result: Alignment, epochs: list[list[luck.Epoch]], runs: tuple[Run, Run]) -> None:
    a, b = epochs
    result.by_content = luck.stored_in_another_order(a, b)
    frameworks = [run.first.framework if run.first else "torch" for run in runs]
    if finding := luck.order_fault(a, b, [run.label for run in runs], frameworks):
        result.findings.append(finding)
    starts = [[epoch.update for epoch in side] + [run.updates + 1] for side, run in zip(epochs, runs, strict=True)]
    parted = [min(x, y) for x, y in zip(*starts, strict=False) if x != y]
    other_lengths = any(x.batches != y.batches or x.update != y.update for x, y in zip(a, b, strict=False))
    if parted and other_lengths:
        result.in_step_until = parted[0] - 1
    if a and b and not (a[0].whole and b[0].whole):
        result.unchecked.append("whether the first epoch covers the same examples: replay ended inside it")
    if a and b and min(len(a), len(b)) < 2 and any(run.stopped for run in runs):
        result.unchecked.append("whether each epoch is shuffled afresh: replay ended before the second")
