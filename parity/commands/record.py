import os
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from parity.cli import Flat, parse, print_json, split_at_dashes
from parity.commands.common import ReportOptions, publish, repeating
from parity.compare.health import Inspection, inspect
from parity.console import plural, printable, say, short
from parity.errors import UsageError
from parity.launch.sides import Side, command_side, split_command
from parity.launch.tasks import Task
from parity.report import markdown
from parity.report.conclusion import describe, warning
from parity.report.single import write_run_report
from parity.report.terminal import warning_lines
from parity.trace.secrets import redacted
from parity.verify.recording import claim, record, record_transparently
from parity.verify.rules import EveryOptions, Rules, ScriptOptions, StartOptions


@dataclass(frozen=True)
class RecordOptions:
    """Run the command after --, and keep its trace in --out. Its output goes beside that, to TRACE.log."""

    script: Flat[ScriptOptions]
    sparse: Flat[EveryOptions]
    output: Flat[ReportOptions]
    max_steps: int | None = None
    """End the script cleanly after this many updates."""
    strict: bool = False
    """Exit with 1 if there is a warning."""
    transparent: bool = False
    """Pass the script's input, output, signals and exit status through, and wait for it however long it takes."""


def _headline(seen: Inspection) -> str:
    run = seen.run
    if seen.problem:
        return "INCONCLUSIVE"
    if not run.updates:
        return f"RECORDED {plural(sum(each.calls for each in run.early_evaluations), 'call')} of a model"
    text = f"RECORDED {plural(run.updates, 'update')} on {plural(len(run.ranks), 'rank')}"
    text += f" (weights and gradients read at {run.updates_read:,})" if run.updates_read else ""
    trainings = len(run.first.trainings) if run.first else 1
    return f"{text}, in {trainings} trainings" if trainings > 1 else text


def _text(seen: Inspection, log: Path | None, report: Path | None = None) -> str:
    lines = [f"  {seen.problem}"] if seen.problem else []
    lines += [*warning_lines(list(map(warning, seen.warnings))), f"  trace: {short(seen.run.trace.path)}"]
    lines += [f"  {name}: {short(path)}" for name, path in (("log", log), ("report", report)) if path]
    return printable("\n".join([_headline(seen), "", *lines]))


def _transparently(side: Side, out: Path, rules: Rules, task: Task | None) -> int:
    trace, status = record_transparently(side, out, rules, task)
    with suppress(Exception):  # Nothing of ours may change the status.
        if trace:
            say(f"\nparity: {_text(inspect(trace), None)}")
    if status < 0:  # End as the command did, since a scheduler tells a signal from a status.
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


def main(words: list[str]) -> int:
    own, command = split_at_dashes(words)
    if command is None and (quoted := next((word for word in own[-1:] if " " in word and word[0] != "-"), None)):
        raise UsageError(
            f"give the command after --, with no quotes: parity record -- {' '.join(redacted(quoted.split()))}"
        )
    args = parse(RecordOptions, own, "parity record")
    if not command:
        raise UsageError("give the command after --, as in: parity record --out trace -- python train.py")
    if args.transparent and (args.strict or args.output != ReportOptions(out=args.output.out)):
        raise UsageError(
            "--transparent leaves the output and the status to the script, and waits: "
            "it takes no --json, --junit, --markdown, --strict or --timeout."
        )
    starts = StartOptions(**asdict(args.script))
    rules = Rules(args.output.timeout, max_steps=args.max_steps, starts=starts, every=args.sparse.every)
    rules.check()
    side = command_side(split_command(command))
    out, task = claim(side, args.output.out)
    if args.transparent:
        return _transparently(side, out, rules, task)
    trace, log, failed = record(side, out, rules, task)
    if trace is None:  # The last task to end reports for all.
        return 3 if failed else 0
    seen = inspect(trace)
    report = write_run_report(seen, _headline(seen), out)
    run, problem, text, fails = seen.run, seen.problem, _text(seen, log, report), args.strict and bool(seen.warnings)
    verdict = "inconclusive" if problem else "warned" if fails else "recorded"

    def page() -> str:
        return markdown.page(_headline(seen), text.partition("\n")[2], repeating(["record", *words]))

    publish(args.output, side.label, verdict, problem or _headline(seen), text, page)
    if args.output.json:
        outcome = {"schema": 1, "verdict": "inconclusive" if problem else None, "reason": problem, **describe(run)}
        warnings = [asdict(warning(found)) for found in seen.warnings]
        print_json(
            outcome
            | {
                "metrics": run.last_metrics(),
                "warnings": warnings,
                **({"updates_read": run.updates_read} if run.updates_read else {}),
                "out": str(out),
                "log": str(log),
                "report": report and str(report),
            }
        )
    else:
        print(f"\n{text}")
    return 3 if problem else int(fails)
