from dataclasses import asdict, dataclass

from parity.cli import Flat, parse, print_json, split_at_dashes
from parity.commands.output import ReportOptions
from parity.compare.warnings import inspect
from parity.console import plural, printable, say, short
from parity.errors import UsageError
from parity.launch.bars import Bars
from parity.launch.process import supervise
from parity.launch.recording import Recording
from parity.launch.sides import command_side, split_command
from parity.report.conclusion import describe, warning
from parity.report.junit import write_junit
from parity.report.terminal import warning_lines
from parity.storage import new_run_folder
from parity.verify.rules import Rules


@dataclass(frozen=True)
class Record:
    """Run the command after --, and keep its trace in --out. Its output goes beside that, to TRACE.log."""

    output: Flat[ReportOptions]
    max_steps: int | None = None
    """End the script cleanly after this many updates."""


def main(words: list[str]) -> int:
    words, command = split_at_dashes(words)
    args = parse(Record, words, "parity record")
    if not command:
        raise UsageError("give the command after --, as in: parity record --out trace -- python train.py")
    rules, side = Rules(args.output.timeout, max_steps=args.max_steps), command_side(split_command(command))
    out = new_run_folder(args.output.out, "record").resolve()
    log = out.with_name(f"{out.name}.log")  # Not inside: a trace is safe to publish, and a log may not be.
    say(f"Running {side.label}")
    recording = Recording(side, out, out, log, {"max_steps": rules.max_steps})
    with Bars() as bars:

        def tick() -> None:
            bars.show(side.label, recording.updates, rules.max_steps)
            recording.end_if_stopped()

        supervise([recording.job], rules.timeout, tick)
    seen = inspect(recording.finish(recording.failure()))
    run, problem, warnings = seen.run, seen.problem, list(map(warning, seen.warnings))
    first = (
        "INCONCLUSIVE" if problem else f"RECORDED {plural(run.updates, 'update')} on {plural(len(run.ranks), 'rank')}"
    )
    if not problem and run.first and len(run.first.trainings) > 1:
        first += f", in {plural(len(run.first.trainings), 'training')}"
    lines = [
        *([f"  {problem}"] if problem else []),
        *warning_lines(warnings),
        f"  trace: {short(out)}",
        f"  log: {short(log)}",
    ]
    text = printable("\n".join([first, "", *lines]))
    if args.output.junit:
        write_junit(args.output.junit, side.label, "inconclusive" if problem else "recorded", problem or first, text)
    if args.output.json:
        outcome = {"schema": 1, "verdict": "inconclusive" if problem else None, "reason": problem, **describe(run)}
        print_json(
            outcome
            | {"metrics": run.last_metrics(), "warnings": list(map(asdict, warnings)), "out": str(out), "log": str(log)}
        )
    else:
        print(f"\n{text}")
    return 3 if problem else 0
