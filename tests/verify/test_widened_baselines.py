"""A portable baseline's widened run, which judges on other hardware. Another thread count stands in for that."""

from dataclasses import replace
from pathlib import Path

import pytest
from conftest import FIXTURES, compare, outcome, slow

import parity
from parity.report.terminal import render
from parity.trace.baseline import write_baseline
from parity.trace.reader import Trace, open_baseline
from parity.verify.other_hardware import on_other_hardware
from parity.verify.portable import make_portable, portable_updates
from parity.verify.rules import Rules

SHORT = ("deep_long.py", "updates=8", "at=6")
HELD = 2
"""The real run's envelope is cut to this, as a longer run's rounding would cut it long before a change."""


def portable(traces, folder, *changes, known=()):
    def rerun(name, purpose, scheme=None, **options):
        return [traces(*SHORT, *changes, **options)]

    return make_portable(rerun, [traces(*SHORT, *changes)], list(known), folder)


def stored(made, path):
    write_baseline(made, path)
    (past,) = open_baseline(path)
    return past.amended(label="baseline", envelope={name: row[:HELD] for name, row in past.manifest.envelope.items()})


@pytest.fixture(scope="module")
def past(traces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("portable")
    made, problems, notes = portable(traces, folder)
    assert (problems, notes) == ([], [])
    return stored(made, folder / "baseline.jsonl")


def elsewhere(traces, past, *changes, widened=None):
    def widen():
        return widened or traces(*SHORT, "threads=2", *changes, widen="float64")

    return on_other_hardware(Rules(), past, traces(*SHORT, "threads=2", *changes), None, widen).result()


def crashed(trace, at_once=True):
    trace = replace(trace, ranks={}) if at_once else trace
    return trace.amended(status="failed", failure="failed with status 1", error="AssertionError")


def test_a_pass_is_close_and_says_how_sharp_it_was(traces, past):
    result = elsewhere(traces, past)
    facts = result.to_json()
    assert (result.verdict, result.updates, facts["portable_updates"], portable_updates(past)) == ("close", 8, 8, 8)
    assert (facts["comparator"], facts["smallest_fault_at_worst"]) == ("widened", 1e-5)
    assert "judged widened" in " ".join(result.notes)
    assert "a fault of 0.001% of the gradient" in " ".join(result.notes)
    assert f"precision after update {HELD}" in result.coverage.not_covered[0]
    assert result.sides["b"]["weights"] == compare(past, traces(*SHORT, "threads=2")).sides["b"]["weights"]


@pytest.mark.parametrize(
    ("change", "cause", "update"),
    [
        ("smoothing=0.001", "loss", 6),
        ("gradient=1e-5", "clipping", 6),
        ("other-labels", "evaluation", 8),
        slow("evaluation=1.001", "evaluation", 8),
        slow("saved=1.0001", "saved-weights", 8),
        # Widening takes these away.
        ("autocast", "precision", 6),
        ("inner-cast", "precision", 6),
        ("saves-half", "saved-weights", 8),
        slow("evaluates-in-bf16", "evaluation", 8),
        slow("bf16", "initial-weights", 1),
    ],
)
def test_a_fault_past_the_real_runs_envelope(traces, past, change, cause, update):
    result = elsewhere(traces, past, change)
    assert outcome(result) == ("diverged", cause, update)
    assert "Parity failed" not in render(result)


def test_a_fault_too_faint_for_a_sketch_gets_no_fix_and_is_not_put_down_to_hardware(traces, past):
    result = elsewhere(traces, past, "logits=1.0000001")
    finding = result.findings[0]
    assert (*outcome(result), finding.alternatives, finding.fix) == ("diverged", "loss", 6, ["forward"], "")
    assert "last bits" not in render(result)


def test_another_dtype_where_the_real_run_has_no_envelope(traces, past):
    result = elsewhere(traces, past.amended(envelope={}), "bf16")
    assert (result.verdict, result.findings[0].update, "bfloat16" in render(result)) == ("diverged", 1, True)


def test_a_cast_that_only_the_last_evaluation_makes(traces, past):
    result = elsewhere(traces, past, "at=9", "inner-cast")
    assert (*outcome(result)[:2], result.findings[0].subject) == ("diverged", "precision", "bfloat16")


def test_a_widened_start_that_fails_leaves_the_envelope_to_judge(traces, past):
    result = elsewhere(traces, past, widened=crashed(traces(*SHORT, "threads=2", widen="float64")))
    assert (result.verdict, result.updates, "comparator" in result.to_json()) == ("close", HELD, False)
    assert "cannot judge: deep_long.py fails with AssertionError" in " ".join(result.notes)


def test_one_that_fails_after_training_still_judges_that(traces, past):
    result = elsewhere(traces, past, widened=crashed(traces(*SHORT, "threads=2", widen="float64"), at_once=False))
    assert (result.verdict, result.updates, result.coverage.examples) == ("close", 8, 0)
    assert "cannot judge what follows update 8" in " ".join(result.notes)


def test_with_neither_there_is_no_pass(traces, past):
    failed = crashed(traces(*SHORT, "threads=2", widen="float64"))
    assert elsewhere(traces, past.amended(envelope={}), widened=failed).verdict == "inconclusive"


def test_data_that_was_rounded_otherwise_is_no_fault(traces, past):
    result = elsewhere(traces, past, "rounded=1e-7")
    assert (result.verdict, result.updates) == ("close", HELD)
    assert "other last bits" in " ".join(result.notes)


def test_a_script_that_cannot_be_widened_gets_only_an_envelope(traces, tmp_path):
    def rerun(name, purpose, scheme=None, **options):
        trace = traces(*SHORT, **options)
        return [crashed(trace) if "widen" in options else trace]

    made, problems, notes = make_portable(rerun, [traces(*SHORT)], [], tmp_path)
    assert (problems, "fails with AssertionError" in notes[0]) == ([], True)
    result = elsewhere(traces, stored(made, tmp_path / "baseline.jsonl"))
    assert (result.verdict, result.updates) == ("close", HELD)
    assert "fails with AssertionError" in " ".join(result.notes)


def test_an_unchanged_baseline_is_kept(traces, past, tmp_path):
    assert portable(traces, tmp_path, known=[past])[0][0] is past


def test_format_3_stays_readable():
    folder = FIXTURES / "portable-3"
    (past,) = open_baseline(folder / "baseline.jsonl")
    now, widened = (Trace.open(folder / name) for name in ("other-cpu", "other-cpu-widened"))
    result = on_other_hardware(Rules(), past, now, None, lambda: widened).result()
    assert (result.verdict, result.updates, result.to_json()["comparator"]) == ("close", 3, "widened")
    narrowed = past.widened.amended(envelope=past.widened.manifest.envelope | {"backward": [1e-18] * 3})
    assert on_other_hardware(Rules(), replace(past, widened=narrowed), now, None, lambda: widened).outcome.found


def test_a_baseline_that_has_lost_its_widened_run_is_refused():
    lines = (FIXTURES / "portable-3/baseline.jsonl").read_bytes().splitlines(keepends=True)
    second = next(place for place, line in enumerate(lines) if b'"widened":true' in line)
    for half in (lines[:second], lines[second:]):
        Path("half.jsonl").write_bytes(b"".join(half))
        with pytest.raises(parity.UsageError, match="lacks its real run or its widened one"):
            open_baseline(Path("half.jsonl"))
