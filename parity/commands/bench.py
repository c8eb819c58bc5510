from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

from parity.bench.backends import bench_backends
from parity.bench.commands import bench_commands
from parity.bench.timing import default_warm_up
from parity.cli import Flat, OutputOptions, Positional, parse, print_json
from parity.compare.sketches import Tolerance
from parity.console import say
from parity.errors import UsageError
from parity.launch.sides import is_program, split_command
from parity.report.bench import render_html, render_text
from parity.report.result import EXIT_STATUS, Result
from parity.storage import new_run_folder, refuse_used, to_json
from parity.verify.rules import ReplayOptions, Rules, StartOptions
from parity.verify.runner import Runner
from parity.workload_command import Named, RecipeOptions, Training, find_workload, parse_with_workload

_DEFAULT_STEPS = 60


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    output: Flat[OutputOptions]
    rounds: int = 4
    """Timed runs of each side."""
    warm_up: int | None = None
    """Updates at the start of each run that are not timed. Default: 5, or half of a shorter run."""

    def __post_init__(self) -> None:
        if self.rounds < 2:
            raise UsageError("--rounds must be at least 2, to give an interval.")

    def warm_up_of(self, updates: int) -> int:
        warm_up = default_warm_up(updates) if self.warm_up is None else self.warm_up
        if not 1 <= warm_up < updates:
            raise UsageError(f"--warm-up must be at least 1, and leave some of the run's {updates} updates to time.")
        return warm_up


@dataclass(frozen=True, kw_only=True)
class BenchWorkload(BenchOptions):
    """Time Lightning, Accelerate and bare DDP on one recipe, for 60 updates unless --max-steps or --epochs is given.

    --devices takes several counts, as in --devices 1 2 4.
    """

    workload: Named[str]
    recipe: Flat[RecipeOptions]


@dataclass(frozen=True, kw_only=True)
class BenchCommands(BenchOptions):
    """Time training commands, unmodified, and say whether they do the same work.

    To time a workload on each backend instead, see: parity bench mrpc --help
    """

    commands: Positional[tuple[str, ...]]
    """Each in quotes. The others are held against the first."""
    max_steps: int = _DEFAULT_STEPS
    """End each run after this many updates."""
    shared: Annotated[tuple[Path, ...], tyro.conf.UseAppendAction] = ()
    """A file or folder that one start may leave for the next, such as a cache that you trust. Repeatable."""
    replay: Flat[ReplayOptions]
    tolerance: Flat[Tolerance]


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


def _commands(words: list[str]) -> int:
    args = parse(BenchCommands, words, "parity bench")
    if not args.commands:
        raise UsageError("give a workload, or training commands in quotes.")
    commands = list(map(split_command, args.commands))
    rules = Rules(
        args.output.timeout, args.tolerance, args.max_steps, replay=args.replay, starts=StartOptions(shared=args.shared)
    )
    args.warm_up_of(args.max_steps)
    runner = Runner(new_run_folder(args.output.out, "bench"), rules)
    return _deliver(*bench_commands(runner, commands, args.rounds, args.warm_up), args.output)


def _workload(words: list[str]) -> int:
    words, more = _device_counts(words)
    args = parse_with_workload(BenchWorkload, words, "parity bench")
    refuse_used(args.output.out)
    recipe = args.recipe
    if recipe.max_steps is None and recipe.epochs is None:
        recipe = replace(recipe, max_steps=_DEFAULT_STEPS)
    counts = sorted({1 if recipe.devices is None else recipe.devices, *more})
    trainings = [Training.prepare(args.workload, replace(recipe, devices=counts[0]))]
    recipe = replace(recipe, preset="offline") if trainings[0].facts.fallback else recipe
    trainings += [Training.prepare(args.workload, replace(recipe, devices=devices)) for devices in counts[1:]]
    warm_up = args.warm_up_of(min(training.updates or 0 for training in trainings))
    say(trainings[-1].headline)
    out = new_run_folder(args.output.out, "bench")
    return _deliver(bench_backends(trainings, out, args.rounds, warm_up, args.output.timeout), [], args.output)


def _deliver(result: dict[str, Any], comparisons: list[Result], output: OutputOptions) -> int:
    out = Path(result["out"])
    result["report"] = str(out / "report.html")
    (out / "report.html").write_text(render_html(result, comparisons), encoding="utf-8")
    (out / "result.json").write_text(to_json(result))
    if output.json:
        print_json(result)
    else:
        print(f"\n{render_text(result, comparisons)}")
    return EXIT_STATUS[result["verdict"]] if result["verdict"] else 0


def main(words: list[str]) -> int:
    pairs = zip(["", *words], words, strict=False)
    workload = find_workload([word for before, word in pairs if before not in ("--shared", "--out")])
    return _workload(words) if workload and not is_program(workload) else _commands(words)
