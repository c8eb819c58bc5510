"""What Parity costs on the built-in workloads: python benchmarks/workloads.py --data FOLDER

Run it on an idle machine. Each ratio comes from runs that take turns, round after round. `base` needs 20 GB of memory.
"""

import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Literal

import psutil
import tyro

from parity.bench.backends import three_sides
from parity.bench.timing import Timer, Timing, ratio, rotated, step_medians
from parity.launch.sides import Side
from parity.record.config import RecordConfig
from parity.workload_command import RecipeOptions, Training

Part = Literal["recording", "steps", "whole", "base", "equivalent"]
_TIMEOUT, _EVERY = 900, 20


@dataclass(frozen=True)
class Options:
    data: Path
    """The folder with MRPC."""
    rounds: int = 4
    parts: tuple[Part, ...] = ("recording", "steps", "whole", "base", "equivalent")
    """recording, steps: the small model's CPU and step times. whole: whole commands. base, equivalent: BERT-base."""


def show(measure: str, mine: list[float], theirs: list[float]) -> None:
    found = ratio(mine, theirs)
    figures = f"{found['ratio']:.3f} ({found['low']:.3f} to {found['high']:.3f})"
    print(f"{measure}: {figures}; {median(mine):.4g} to {median(theirs):.4g}", flush=True)


def take_turns(
    sides: dict[str, Side], rounds: int, warm_up: int, work: Path, ranks: int = 2
) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    for number in range(rounds):
        timer = Timer(work, ranks, warm_up, _TIMEOUT, take_turns=True)
        recorded = {
            "recorded": RecordConfig(trace=str(work / f"trace-{number}")),
            "sparse": RecordConfig(trace=str(work / f"sparse-{number}"), every=_EVERY),
        }
        for name, timing in timer.time(rotated(sides, number), recorded).items():
            timings[name].append(timing)
    return timings


def show_recorder(timings: dict[str, list[Timing]], model: str) -> None:
    both = timings["recorded"], timings["bare"]
    assert len({digest for runs in both for run in runs for digest in run.weights}) == 1, "recording changed the run"
    show(f"recorded step to unrecorded, {model} (s)", step_medians(both[0]), step_medians(both[1]))
    mine, theirs = ([max(run.memory) / 1e6 for run in runs] for runs in both)
    show(f"recorded memory to unrecorded, {model} (MB)", mine, theirs)


def recording(recipe: RecipeOptions, rounds: int, work: Path) -> None:
    """By CPU time, which a busy machine disturbs far less. A mean, since --every pays at one update in many."""
    # One thread, since OpenMP's others spin as they wait.
    recipe = replace(recipe, devices=1, threads=1, max_steps=5 + 3 * _EVERY, eval_limit=2)
    sides = dict.fromkeys(("bare", "recorded", "sparse"), three_sides(Training.prepare("mrpc", recipe))["bare"])
    timings = take_turns(sides, rounds, 5, work, ranks=1)
    assert len({run.weights[0] for runs in timings.values() for run in runs}) == 1, "recording changed the run"
    means = {name: [fmean(run.cpu) for run in runs] for name, runs in timings.items()}
    show("recorded step to unrecorded (CPU s)", means["recorded"], means["bare"])
    show(f"step under --every {_EVERY} to unrecorded (CPU s)", means["sparse"], means["bare"])


def steps(recipe: RecipeOptions, rounds: int, work: Path) -> None:
    recipe = replace(recipe, max_steps=65, eval_limit=32)
    sides = three_sides(Training.prepare("mrpc", recipe))
    sides["recorded"] = sides["bare"]
    for name, changed in {
        "original": recipe.with_values(padding="max"),
        "tuned": recipe.with_values(fused=True, group_by_length=True),
    }.items():
        sides[name] = three_sides(Training.prepare("mrpc", changed))["accelerate"]
    timings = take_turns(sides, rounds, 5, work)
    medians = {name: step_medians(runs) for name, runs in timings.items()}
    for name in ("lightning", "accelerate"):
        show(f"{name} step to bare (s)", medians[name], medians["bare"])
    show_recorder(timings, "small BERT")
    show("original step to --padding longest --fused --group-by-length (s)", medians["original"], medians["tuned"])


def seconds(work: Path, *words: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True, cwd=work)
    return time.perf_counter() - start


def whole(recipe: RecipeOptions, rounds: int, work: Path) -> None:
    Training.prepare("mrpc", recipe)  # Both sides of the ratio start with the data prepared.
    torchrun = ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "parity.bare_ddp"]
    ours, bare = [], []
    for _ in range(rounds):
        bare.append(seconds(work, *torchrun, "mrpc", *recipe.words()))
        ours.append(seconds(work, "parity", "run", "mrpc", *recipe.words()))
        bare[-1] += seconds(work, *torchrun, "mrpc", *recipe.words())
    show("parity run to two bare runs (s)", ours, bare)
    traces = ["runs/run-1/lightning", "runs/run-1/accelerate"]
    for words in (["--help"], ["compare", *traces]):
        print(f"parity {words[0]}: {median(seconds(work, 'parity', *words) for _ in range(5)):.2f} s")


def base(recipe: RecipeOptions, rounds: int, work: Path) -> None:
    updates = 7
    bare = three_sides(Training.prepare("mrpc", replace(recipe, preset="full", max_steps=updates, eval_limit=2)))[
        "bare"
    ]
    show_recorder(take_turns({"bare": bare, "recorded": bare}, rounds, 1, work), "BERT-base")
    lines = (work / "trace-0/rank-0.jsonl").read_bytes().splitlines()
    print(f"trace on BERT-base: {max(map(len, lines[2 : 1 + updates])) / 1000:.1f} KB an update and rank")


def watched(work: Path, *words: str) -> tuple[float, int, str]:
    """A command's seconds, the peak resident bytes of its largest process, and what it printed."""
    start, peak = time.perf_counter(), 0
    with (work / "printed").open("w") as printed:
        process = psutil.Popen(words, stdout=printed, cwd=work)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max([peak, *(child.memory_info().rss for child in process.children(recursive=True))])
        time.sleep(0.05)
    assert process.returncode == 0, (work / "printed").read_text()
    return time.perf_counter() - start, peak, (work / "printed").read_text()


def equivalent(recipe: RecipeOptions, rounds: int, work: Path) -> None:
    """One round, as it takes minutes."""
    recipe = recipe.with_values(preset="full", padding="longest", warmup_steps=0, max_steps=5, eval_limit=2)
    Training.prepare("mrpc", recipe)
    sides = [
        [sys.executable, "-m", package, "mrpc", *replace(recipe, devices=devices, batch_size=16 // devices).words()]
        for package, devices in (("lightning_impl", 1), ("accelerate_impl", 2))
    ]
    plain = [watched(work, *side) for side in sides]
    lines = (shlex.join([*side, "--out={out}"]) for side in sides)
    took, peak, printed = watched(work, sys.executable, "-m", "parity", "diff", "--equivalent", *lines)
    both, most = sum(run[0] for run in plain), max(run[1] for run in plain)
    print(f"{printed}--equivalent to two plain runs: {took / both:.2f}; {took:.0f} s to {both:.0f} s")
    print(f"its memory to theirs: {peak / most:.2f}; {peak / 1e6:.0f} MB to {most / 1e6:.0f} MB")


def main(options: Options) -> None:
    recipe = RecipeOptions(preset="quick", devices=2, own={"data": options.data.absolute()})
    for part in options.parts:
        with tempfile.TemporaryDirectory() as work:
            {"recording": recording, "steps": steps, "whole": whole, "base": base, "equivalent": equivalent}[part](
                recipe, options.rounds, Path(work)
            )


if __name__ == "__main__":
    main(tyro.cli(Options))
