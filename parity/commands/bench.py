from dataclasses import dataclass, replace

from parity.as_json import to_json
from parity.bench.rounds import bench
from parity.cli import Flat, print_json
from parity.console import say
from parity.errors import UsageError
from parity.options import OutputOptions
from parity.report.bench import render_html, render_text
from parity.seam import Named, RecipeOptions, Training, parse_with_workload
from parity.storage import new_run_folder, refuse_used

_DEFAULT_STEPS = 60


@dataclass(frozen=True)
class Bench:
    """Time Lightning, Accelerate and bare DDP on one recipe, for 60 updates unless --max-steps or --epochs is given.

    --devices takes several counts, as in --devices 1 2 4.
    """

    workload: Named[str]
    recipe: Flat[RecipeOptions]
    output: Flat[OutputOptions]
    rounds: int = 4
    """Runs of each backend."""
    warm_up: int | None = None
    """Updates at the start of each run that are not timed. Default: 5, or half of a shorter run."""


def _device_counts(words: list[str]) -> tuple[list[str], list[int]]:
    """`--devices` is one number wherever else a recipe is given, so further counts are lifted out here."""
    kept: list[str] = []
    more = []
    for word in words:
        follows_count = kept[-2:-1] == ["--devices"] or (kept and kept[-1].startswith("--devices="))
        if follows_count and word.isdecimal():
            more.append(int(word))
        else:
            kept.append(word)
    return kept, more


def main(words: list[str]) -> int:
    words, more = _device_counts(words)
    args = parse_with_workload(Bench, words, "parity bench")
    if args.rounds < 2:
        raise UsageError("--rounds must be at least 2, to give an interval.")
    refuse_used(args.output.out)
    recipe = args.recipe
    if recipe.max_steps is None and recipe.epochs is None:
        recipe = replace(recipe, max_steps=_DEFAULT_STEPS)
    counts = sorted({1 if recipe.devices is None else recipe.devices, *more})
    trainings = [Training.prepare(args.workload, replace(recipe, devices=counts[0]))]
    recipe = replace(recipe, preset="offline") if trainings[0].facts.fallback else recipe
    trainings += [Training.prepare(args.workload, replace(recipe, devices=devices)) for devices in counts[1:]]
    updates = min(training.updates or 0 for training in trainings)
    warm_up = max(1, min(5, updates // 2)) if args.warm_up is None else args.warm_up
    if not 1 <= warm_up < updates:
        raise UsageError(f"--warm-up must be at least 1, and leave some of the run's {updates} updates to time.")
    say(trainings[-1].headline)
    out = new_run_folder(args.output.out, "bench")
    result = bench(trainings, out, args.rounds, warm_up, args.output.timeout) | {"report": str(out / "report.html")}
    (out / "report.html").write_text(render_html(result), encoding="utf-8")
    (out / "result.json").write_text(to_json(result))
    if args.output.json:
        print_json(result)
    else:
        print(f"\n{render_text(result)}")
    return 0 if result["verdict"] == "identical" else 1
