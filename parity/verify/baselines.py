"""A target against its own stored past."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from parity.compare.causes import text
from parity.compare.comparators import Comparator
from parity.compare.engine import compare
from parity.compare.evidence import Evidence
from parity.compare.health import inspect
from parity.compare.sketches import Tolerance
from parity.console import plural, short
from parity.errors import UsageError
from parity.launch.sides import command_side
from parity.report.conclusion import conclude
from parity.report.result import Result
from parity.storage import new_run_folder, refuse_used
from parity.trace.baseline import write_baseline
from parity.trace.format import FORMAT, PORTABLE_VERSION, VERSION
from parity.trace.reader import Trace, open_baseline
from parity.verify.answer import worst_of
from parity.verify.backends import record_backends
from parity.verify.noise import Control, Noise, controls_of
from parity.verify.other_hardware import on_other_hardware
from parity.verify.portable import is_portable, make_portable, portable_updates, record_widened, same_runs
from parity.verify.reference import judge
from parity.verify.reruns import describe_noise, is_noise, tell_noise
from parity.verify.rules import Rules
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target

_BASELINE = re.compile(
    rb'\A(\xef\xbb\xbf)?(<<<<<<<.*\n)?\{(?=.*"crc":).*"format": ?"%s".*"parts": ?\{' % FORMAT.encode()
)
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
    for trace in (*traces, *(each.widened for each in traces if each.widened)):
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
    rules = replace(rules, every=manifest.every) if rules.every is None else rules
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
    sparse = runner.rules.sparse
    if target.command:
        return [
            runner.record(
                "current",
                command_side(target.command),
                replace(sparse(runner.config), like_format=version, scheme=scheme),
            )
        ]
    assert target.training
    return record_backends(
        runner, target.training, halt=False, config=replace(sparse(runner.rules.config), scheme=scheme)
    )


def _rerun(runner: Runner, target: Target, name: str, purpose: str, **changes: Any) -> list[Trace]:
    if target.command:
        config = replace(runner.config, rerun=True, **changes)
        return [runner.record(name, command_side(target.command), config, purpose=purpose).trace]
    assert target.training
    config = replace(runner.rules.config, **changes)
    return [each.trace for each in record_backends(runner, target.training, False, config, f"-{name}", purpose)]


def _check(runner: Runner, target: Target, stored: list[Trace]) -> Result:
    results = {}
    runner.commands.append(stored[0].manifest.command)
    shorter = runner.rules.max_steps not in (None, _limit(stored[0])) and not runner.rules.starts.finish
    limit = runner.rules.max_steps if shorter else None
    all_widened = cache(partial(record_widened, partial(_rerun, runner, target), stored[0].scheme))

    def widened(place: int) -> Trace:
        return all_widened()[place]

    for place, (past, now) in enumerate(zip(stored, _record(runner, target, stored[0]), strict=True)):
        label = "baseline" if target.command else f"{now.name} baseline"
        past = past.amended(label=label)
        answer = on_other_hardware(runner.rules, past, now.trace, limit, partial(widened, place))
        answer = answer or judge(runner, Recorded(label, past), now, same_script=True, limit=limit)
        results[f"{now.name} against its baseline"] = answer.result(_KEYS)
    result = worst_of(results)
    if result.verdict == "diverged":
        if (setup := result.differences["setup"]) and result.about.portable_updates is None:
            changes = "; ".join(f"{name} was {then} and is now {now}" for name, (then, now) in setup.items())
            result.notes.append(
                f"Since the baseline, {changes}. That alone can change last bits: --rtol and --atol allow for it, "
                "and so does a baseline that is written with --update --portable."
            )
        result.notes.append("If the change is intended, record it with --update (in pytest, --parity-update).")
    return result


def _unsteady(runner: Runner, firsts: list[Recorded]) -> tuple[Control | None, Evidence | None]:
    """The second start of a run that does not repeat itself, and where it first differs."""
    for first in () if runner.rules.starts.no_reruns else firsts:
        control = controls_of(runner, first)[0]
        if (held := control.held(Comparator())).complete and held.findings:
            return control, held.findings[0]
    return None, None


def _allowing_for_noise(control: Control) -> tuple[list[Trace], list[str], list[str]]:
    """As `make_portable`, for a script that only predicts."""
    controls = [control, *controls_of(control.runner, control.first)[1:]]
    differs = [each for each in controls if not each.measure(None).passed]
    width = Noise(controls, Tolerance()).at(1, "").rtol or 1
    if differs or width >= 1:
        return [control.first.trace], ["Its predictions vary too much for any tolerance."], []
    return [control.first.trace.amended(envelope={"": [width]}, not_widened="it only predicts.")], [], []


def _update(runner: Runner, target: Target, path: Path, stored: list[Trace], portable: bool) -> Result:
    """The verdict is `identical` once the baseline is the run, and `inconclusive` if the run is unfit to be one."""
    firsts = _record(runner, target)
    traces = [recorded.trace for recorded in firsts]
    problems = [problem for trace in traces if (problem := inspect(trace).problem)]
    changed = not (problems or same_runs(stored, traces))  # If nothing has, the run has repeated itself.
    control, unsteady = _unsteady(runner, firsts) if changed else (None, None)
    noisy = bool(unsteady) if changed else any(trace.manifest.noisy for trace in stored)
    notes: list[str] = []
    # Unless it is asked for, an older baseline gains no widened run while nothing else has changed.
    older = stored and stored[0].manifest.version < PORTABLE_VERSION and not (changed or portable)
    portable = not runner.rules.starts.inference and (portable or noisy or any(map(is_portable, stored)))
    if unsteady and not is_noise(unsteady):
        problems, changed = ["Its second run differs by more than noise, so no later one could match it."], False
    elif unsteady and traces[0].manifest.every:
        problems, changed = ["To allow for its noise, a baseline needs every update: give --every 1."], False
    elif portable and not (problems or older):
        known = [] if changed else stored
        traces, problems, notes = make_portable(partial(_rerun, runner, target), traces, known, runner.out)
        changed = not problems and traces is not known
    elif control:
        traces, problems, notes = _allowing_for_noise(control)
        changed = not problems
    traces = [trace.amended(noisy=noisy) for trace in traces]
    if changed:
        write_baseline(traces, path)
    stored = traces if problems else open_baseline(path)
    outcome = compare(stored[0], traces[0], labels=("baseline", traces[0].manifest.label))
    if control and unsteady:
        side = control.first.trace.manifest.label
        if problems:
            tell_noise(outcome, runner, control.first, unsteady, reason=f"{side} does not repeat itself.")
        else:
            told = text(describe_noise(outcome, runner, control.first, unsteady))
            outcome.note(f"{told} The baseline allows for that, and a pass against it is close.")
    for doubt in (*problems, "The baseline was left as it was.") if problems else ():
        outcome.doubt(doubt)
    result = conclude(outcome, _KEYS)
    result.warnings = [each for each in result.warnings if each.side == outcome.sides[1].label]
    result.about.updated = changed
    if portable and not problems:
        result.about.portable_updates = reach = min(map(portable_updates, stored))
        where = "Here and on other hardware" if noisy else "On other hardware"
        result.notes += [f"{where} it holds for {reach} of {plural(result.updates, 'update')}.", *notes]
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
    travels = any(is_portable(trace) and not trace.manifest.inference for trace in stored)
    if (portable or travels) and update and (rules.starts.no_reruns or rules.starts.inference):
        raise UsageError(
            "a portable baseline comes from reruns of training, so it takes no --no-reruns or --inference."
        )
    if (portable or travels) and (rules.every or 1) > 1:
        raise UsageError("a portable baseline has a tolerance for each update, so it needs them all: give --every 1.")
    if portable and not update and not travels:
        raise UsageError(f"{short(path)} is not portable. Write it again, with --update --portable.")
    target.prepare()
    runner = Runner(new_run_folder(out, "check"), rules)
    runner.plan(1 if target.command else 2)
    result = _update(runner, target, path, stored, portable) if update else _check(runner, target, stored)
    result.about.baseline, result.about.workload = str(path), target.facts
    return result, runner.out
