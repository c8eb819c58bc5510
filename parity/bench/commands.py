"""Times any training commands, and says whether they did the same work."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from parity.bench.timing import Timer, Timing, figures_of, measurable, ratio, rotated, step_means
from parity.console import say
from parity.errors import RunFailed
from parity.launch.files.footprint import FilePolicy
from parity.launch.process import Command
from parity.launch.sides import Side, command_side, told_apart
from parity.report.files import write_reports
from parity.report.result import Result
from parity.verify.answer import least_alike, suggest
from parity.verify.reference import reference
from parity.verify.runner import Runner


def _sides(commands: list[Command]) -> dict[str, Side]:
    sides = told_apart(*map(command_side, commands))
    if len({side.label for side in sides}) < len(sides):
        sides = [replace(side, label=f"{side.label} ({number})") for number, side in enumerate(sides, 1)]
    return {f"command-{number}": side for number, side in enumerate(sides, 1)}


def _compare(runner: Runner, sides: dict[str, Side], commands: list[Command]) -> list[Result]:
    """Each of the others against the first."""
    (name, first), *others = sides.items()
    runner.commands += [side.words for side in sides.values()]
    results = []
    with reference(runner, name, first, throwaway=True) as recorded:
        for (name, side), command in zip(others, commands[1:], strict=True):
            result = suggest(recorded.against(name, side, command == commands[0], throwaway=True).result())
            if result.crashed:
                raise RunFailed(result.reason)
            (folder := runner.out / f"{name}-report").mkdir()
            write_reports(result, folder)
            results.append(result)
    return results


def _recommend(
    rows: list[dict[str, Any]], timings: list[list[Timing]], results: list[Result]
) -> tuple[str | None, str]:
    """Only a command that does the first one's work can be called faster than it."""
    labels, means = [row["label"] for row in rows], list(map(step_means, timings))
    same = [0, *(place for place, result in enumerate(results, 1) if result.passed)]
    said = [
        f"{labels[place]} trains differently from {labels[0]}, so its speed is no gain or loss."
        if result.verdict == "diverged"
        else f"Whether {labels[place]} does the work of {labels[0]} is not known."
        for place, result in enumerate(results, 1)
        if not result.passed
    ]
    if len(same) == 1:
        return None, " ".join(said) or "Give a second command to compare it with."
    best, second = sorted(same, key=lambda place: rows[place]["step_to_first"]["ratio"])[:2]
    found = ratio(means[best], means[second])
    figure = (
        f"its mean step takes {found['ratio']:.2f} times that of {labels[second]} "
        f"(95% interval {found['low']:.2f} to {found['high']:.2f})"
    )
    if measurable(found):
        return labels[best], " ".join([f"{labels[best]} does the same work faster: {figure}.", *said])
    return None, " ".join([f"{labels[best]} does the same work, and is not measurably faster: {figure}.", *said])


def bench_commands(
    runner: Runner, commands: list[Command], rounds: int, warm_up: int | None
) -> tuple[dict[str, Any], list[Result]]:
    """The result as JSON, and the comparisons. The commands never run at once: they may want one port, file or GPU."""
    sides, rules = _sides(commands), runner.rules
    results = _compare(runner, sides, commands) if len(sides) > 1 else []
    policy = FilePolicy([side.words for side in sides.values()], rules.starts.shared, True, ())
    timer = Timer(runner.out, 0, warm_up, rules.timeout, take_turns=False, policy=policy, stop_after=rules.max_steps)
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    for number in range(rounds):
        say(f"Round {number + 1} of {rounds}")
        for name, timing in timer.time(rotated(sides, number)).items():
            timings[name].append(timing)
    # Not medians: a script that waits for its loader in every fourth step has a short one.
    first = step_means(next(iter(timings.values())))
    rows = [
        {
            "label": sides[name].label,
            "command": sides[name].words,
            "devices": len(runs[0].memory),
            **figures_of(runs, fmean(run.examples for run in runs)),
            "step_to_first": ratio(step_means(runs), first),
        }
        for name, runs in timings.items()
    ]
    faster, advice = _recommend(rows, list(timings.values()), results)
    return {
        "schema": 1,
        "verdict": least_alike(results).verdict if results else None,
        "rounds": rounds,
        "out": str(runner.out),
        "results": rows,
        "comparisons": [result.to_json() for result in results],
        "faster": faster,
        "recommendation": advice,
    }, results
