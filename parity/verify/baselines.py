"""A target against its own stored past."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from parity.compare import modes
from parity.compare.comparators import Envelope
from parity.compare.engine import compare
from parity.compare.outcome import NotCovered, Outcome
from parity.compare.warnings import inspect
from parity.console import plural, short
from parity.errors import UsageError
from parity.launch.sides import command_side
from parity.report.conclusion import conclude
from parity.report.result import About, Result
from parity.storage import new_run_folder, refuse_used
from parity.trace.baseline import write_baseline
from parity.trace.format import FORMAT, VERSION
from parity.trace.reader import Trace, open_baseline
from parity.verify.answer import Answer, worst_of
from parity.verify.backends import record_backends
from parity.verify.reference import judge
from parity.verify.rounding import PERTURBATIONS, measure_envelope
from parity.verify.rules import Rules
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target

_BASELINE = re.compile(
    rb'\A(\xef\xbb\xbf)?(<<<<<<<.*\n)?\{(?=.*"crc":).*"format": ?"%s".*"parts": ?\{' % FORMAT.encode()
)
_HARDWARE = {"cpu", "gpu", "threads"}
_KEYS = ("baseline", "current")


def _stored(path: Path, target: Target, update: bool) -> list[Trace]:
    """Refuses, before anything runs, a baseline that cannot be used or must not be replaced."""
    if update:
        if path.is_dir():
            raise UsageError(f"--baseline {short(path)} is a folder. A baseline is one file, such as baseline.jsonl.")
        if not (path.exists() and path.stat().st_size):
            return []
        with path.open("rb") as file:
            if not _BASELINE.search(file.read(1 << 20)):
                raise UsageError(f"{short(path)} is not a baseline, so --update will not replace it.")
        try:
            return open_baseline(path)
        except UsageError:  # A damaged one may be replaced.
            return []
    if not path.exists():
        raise UsageError(f"there is no baseline at {short(path)}. Make it with --update (in pytest, --parity-update).")
    traces = open_baseline(path) if path.is_file() else [Trace.open(path)]
    for trace in traces:
        if problem := inspect(trace).problem:
            raise UsageError(f"the baseline {short(path)} cannot be used: {problem}")
    if len(traces) != (1 if target.command else 2):
        made, asked = ("a workload", "a command") if target.command else ("a command", "a workload")
        raise UsageError(f"{short(path)} is the baseline of {made}, not of {asked}, or is cut short.")
    return traces


def _limit(trace: Trace) -> int | None:
    """The --max-steps that a baseline was made with. Format 1 does not say, but shows it."""
    if trace.manifest.version > 1:
        return trace.manifest.max_steps
    run = inspect(trace).run
    return run.updates if run.stopped else None


def _as_it_was_made(stored: Trace, target: Target, rules: Rules) -> Rules:
    """What the caller has left unsaid of how far to run comes from the baseline."""
    manifest = stored.manifest
    if target.workload:
        given = re.search(r"--max-steps[= ](\d+)", " ".join(manifest.command))
        if given and target.recipe.max_steps is None:
            target.recipe = replace(target.recipe, max_steps=int(given[1]))
        return rules
    limit = rules.max_steps or _limit(stored)
    finish = rules.starts.finish or (manifest.finish and limit == manifest.max_steps)
    starts = replace(rules.starts, finish=finish, inference=rules.starts.inference or manifest.inference)
    starts = replace(starts, deterministic=starts.deterministic or manifest.deterministic)
    return replace(rules, max_steps=limit, starts=starts)


def _record(runner: Runner, target: Target, like: Trace | None = None) -> list[Recorded]:
    version, scheme = (like.manifest.version, like.scheme) if like else (VERSION, None)
    if target.command:
        return [
            runner.record(
                "current", command_side(target.command), replace(runner.config, like_format=version, scheme=scheme)
            )
        ]
    assert target.training
    return record_backends(runner, target.training, halt=False, config=replace(runner.rules.config, scheme=scheme))


def _record_perturbed(runner: Runner, target: Target, seed: int) -> list[Recorded]:
    purpose = f" on slightly moved weights, {seed + 1} of {PERTURBATIONS}"
    if target.command:
        config = replace(runner.config, perturb_start=seed, rerun=True)
        return [runner.record(f"perturbed-{seed + 1}", command_side(target.command), config, purpose=purpose)]
    assert target.training
    config = replace(runner.rules.config, perturb_start=seed)
    return record_backends(runner, target.training, False, config, f"-perturbed-{seed + 1}", purpose)


def _with_envelopes(runner: Runner, target: Target, firsts: list[Recorded]) -> tuple[list[Trace], list[str]]:
    """The traces, and why one of them cannot be made portable."""
    traces = [first.trace for first in firsts]
    perturbed = [[each.trace for each in _record_perturbed(runner, target, seed)] for seed in range(PERTURBATIONS)]
    write_baseline(traces, summary := runner.out / "summary.jsonl")
    measured = list(map(measure_envelope, open_baseline(summary), map(list, zip(*perturbed, strict=True))))
    summary.unlink()
    problems = [f"Not even its first update is portable. {why}" for envelope, why in measured if not envelope.updates]
    return [trace.amended(envelope=each.stages) for trace, (each, _) in zip(traces, measured, strict=True)], problems


def _on_other_hardware(rules: Rules, past: Trace, now: Trace, limit: int | None) -> Answer | None:
    """None unless the baseline is portable, and has to be."""
    envelope = Envelope(past.manifest.envelope)
    if not envelope.updates or rules.tolerance:
        return None
    exact = compare(past, now, allowances=rules.replay.allowances)
    if exact.verdict != "diverged" or _HARDWARE.isdisjoint(exact.setup_differences()):
        return None
    made, reach = exact.runs[0].updates, min(envelope.updates, rules.max_steps or envelope.updates)
    outcome = compare(past, now, modes.plain(envelope, reach if reach < made else None), allowances=exact.allowances)
    if outcome.passed:  # Past the envelope the numbers may be anything, but the run must still be sound and whole.
        for seen in compare(past, now, modes.beyond_rounding(limit), allowances=exact.allowances).findings:
            outcome.add(seen.but(agreed=""))
    outcome.note(
        f"This is other hardware than the baseline's, so {reach} of its {plural(made, 'update')} were held to its "
        f"envelope, which is at most {envelope.for_inputs(reach).rtol:g} wide."
    )
    return Answer(outcome, About(portable_updates=reach))


def _check(runner: Runner, target: Target, stored: list[Trace]) -> Result:
    results = {}
    runner.commands.append(stored[0].manifest.command)
    shorter = runner.rules.max_steps not in (None, _limit(stored[0])) and not runner.rules.starts.finish
    limit = runner.rules.max_steps if shorter else None
    for past, now in zip(stored, _record(runner, target, stored[0]), strict=True):
        label = "baseline" if target.command else f"{now.name} baseline"
        past = past.amended(label=label)
        answer = _on_other_hardware(runner.rules, past, now.trace, limit)
        answer = answer or judge(runner, Recorded(label, past), now, same_script=True, limit=limit)
        results[f"{now.name} against its baseline"] = answer.result(_KEYS)
    result = worst_of(results)
    if result.verdict == "diverged":
        if (setup := result.differences["setup"]) and not result.about.portable_updates:
            changes = "; ".join(f"{name} was {then} and is now {now}" for name, (then, now) in setup.items())
            result.notes.append(
                f"Since the baseline, {changes}. That alone can change last bits: --rtol and --atol allow for it, "
                "and so does a baseline that is written with --update --portable."
            )
        result.notes.append("If the change is intended, record it with --update (in pytest, --parity-update).")
    return result


def _says_the_same(outcome: Outcome) -> bool:
    """Not if something was left out of the comparison, such as a metric that is new."""
    other_context = outcome.setup_differences() or outcome.version_differences()
    left_out = any(each.one_sided for each in outcome.events(NotCovered))
    old, new = (run.trace.manifest for run in outcome.runs)
    same_reach = (old.finish, old.inference, old.envelope) == (new.finish, new.inference, new.envelope)
    return outcome.verdict == "identical" and same_reach and not other_context and not left_out


def _unchanged(path: Path, traces: list[Trace]) -> bool:
    try:
        return all(_says_the_same(compare(old, new)) for old, new in zip(open_baseline(path), traces, strict=True))
    except (OSError, ValueError):  # There is none yet, or it is damaged.
        return False


def _update(runner: Runner, target: Target, path: Path, portable: bool) -> Result:
    """The verdict is `identical` once the baseline is the run, and `inconclusive` if the run is unfit to be one."""
    firsts = _record(runner, target)
    traces = [recorded.trace for recorded in firsts]
    problems = [problem for trace in traces if (problem := inspect(trace).problem)]
    if portable and not problems:
        traces, problems = _with_envelopes(runner, target, firsts)
    changed = not problems and not _unchanged(path, traces)
    if changed:
        write_baseline(traces, path)
    stored = traces if problems else open_baseline(path)
    outcome = compare(stored[0], traces[0], labels=("baseline", traces[0].manifest.label))
    for doubt in (*problems, "The baseline was left as it was.") if problems else ():
        outcome.doubt(doubt)
    result = conclude(outcome, _KEYS)
    result.warnings = [each for each in result.warnings if each.side == outcome.sides[1].label]
    result.about.updated = changed
    if portable and not problems:
        result.about.portable_updates = reach = min(Envelope(trace.manifest.envelope).updates for trace in traces)
        result.notes.append(f"On other hardware it holds for {reach} of {plural(result.updates, 'update')}.")
    return result


def check_target(
    target: Target, path: Path, update: bool, out: Path | None, rules: Rules, portable: bool = False
) -> tuple[Result, Path]:
    """The result, and the run folder."""
    refuse_used(out)
    stored = _stored(path, target, update)
    with suppress(UsageError):  # Only a baseline that is about to be replaced can be damaged here.
        rules = _as_it_was_made(stored[0], target, rules) if stored else rules
    rules.check()
    portable = portable or any(trace.manifest.envelope for trace in stored)
    if portable and update and (rules.starts.no_reruns or rules.starts.inference):
        raise UsageError(
            "a portable baseline comes from reruns of training, so it takes no --no-reruns or --inference."
        )
    if portable and not update and not stored[0].manifest.envelope:
        raise UsageError(f"{short(path)} is not portable. Write it again, with --update --portable.")
    target.prepare()
    runner = Runner(new_run_folder(out, "check"), rules)
    result = _update(runner, target, path, portable) if update else _check(runner, target, stored)
    result.about.baseline, result.about.workload = str(path), target.facts
    return result, runner.out
