"""Baselines that are checked on other hardware than made them."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from conftest import FIXTURES, cli, compare, outcome, script

import parity
from parity.compare import engine, modes
from parity.compare.comparators import Envelope
from parity.compare.sketches import Tolerance
from parity.report.conclusion import conclude
from parity.trace.format import decode, encode
from parity.trace.reader import Trace
from parity.verify.other_hardware import on_other_hardware
from parity.verify.rounding import PERTURBATIONS, measure_envelope, suggest_a_tolerance
from parity.verify.rules import Rules

vectorised = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs a CPU with two sets of kernels"
)


def check(*changes, options=(), expect=0, name="deep.py"):
    words = ["check", "--baseline", "base.jsonl", "--json", *options, "--", "python", *script(name, *changes)]
    return cli(*words, expect=expect).json


@pytest.mark.slow
@vectorised
@pytest.mark.parametrize("changes", [[], ["adam"], ["bf16"], ["seed=1"]], ids=str)
def test_a_portable_baseline_holds_for_the_whole_run(monkeypatch, changes):
    long = partial(check, *changes, name="deep_long.py")
    assert long(options=["--update", "--portable"])["portable_updates"] == 100
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    result = long("threads=2", options=["--junit", "junit.xml"])
    assert (result["verdict"], result["updates"], result["portable_updates"]) == ("close", 100, 100)
    assert (result["comparator"], result["largest_gap"] < 1e-6) == ("widened", True)
    assert float(ElementTree.parse("junit.xml").find(".//testcase").get("time")) > 0.5
    assert torch.load("last.pt")["model"]["0.weight"].dtype != torch.float64, "a widened start wrote the user's file"
    finding = long("threads=2", "smoothing=0.001", expect=1)["findings"][0]
    assert (finding["cause"], finding["update"]) == ("loss", 80)


@pytest.mark.thorough
@vectorised
def test_other_hardware_is_named_where_the_starting_weights_show_it(monkeypatch):
    check(options=["--update", "--max-steps", 2])
    assert "is not portable" in check(options=["--portable"], expect=2)["error"]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    result = check(expect=1)
    assert (result["findings"][0]["cause"], "cpu" in result["differences"]["setup"]) == ("topology", True)
    assert "--portable" in " ".join(result["notes"])


@pytest.mark.slow
def test_on_the_same_hardware_it_is_exact_and_stays_portable():
    check(options=["--update", "--portable"])
    written = Path("base.jsonl").read_bytes()
    assert check()["verdict"] == "identical"
    assert check("rate=1.000001", expect=1)["findings"][0]["cause"] == "learning-rate"
    assert not check(options=["--update"])["updated"]
    assert Path("base.jsonl").read_bytes() == written
    assert json.loads(written.splitlines()[0])["envelope"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("rounding", ("close",)),
        ("label-smoothing", ("diverged", "loss", 1)),
        ("nesterov", ("diverged", "optimizer", 1)),
        ("other-seed", ("diverged", "initial-weights", 1)),
        ("shifted-labels", ("diverged", "data-content", 1)),
        ("unscaled-pixels", ("diverged", "data-content", 1)),
        ("other-order", ("diverged", "data-order", 1)),
        ("other-decay", ("diverged", "learning-rate", 5)),
    ],
)
def test_an_envelope_allows_rounding_and_nothing_else(traces, change, expected):
    plain = traces("images_torch.py")
    envelope, _ = measure_envelope(
        plain, [traces("images_torch.py", perturb_start=seed) for seed in range(PERTURBATIONS)]
    )
    assert envelope.updates == 8
    assert outcome(compare(plain, traces("images_torch.py", change), envelope)) == expected


def test_an_envelope_never_narrows_for_a_stage_that_it_has_not_met():
    envelope = Envelope({"loss": [1e-5, 1e-4], "step": [1e-3, 1e-2]})
    assert [envelope.at(*where).rtol for where in ((0, "loss"), (2, "loss"), (1, "other"))] == [1e-5, 1e-4, 1e-3]


def test_a_released_baseline_holds_each_stage_to_its_own_tolerance():
    """A stage that the envelope does not name gets its widest tolerance, so a renamed one would pass more."""
    past, now = (Trace.open(FIXTURES / "portable-2" / name) for name in ("baseline.jsonl", "other-cpu"))
    stored = past.manifest.envelope
    assert engine.compare(past, now, modes.plain(Envelope(stored), limit=3)).verdict == "close"
    for stage, cause in (("starting weights", "initial-weights"), ("forward", "forward"), ("backward", "gradient")):
        narrowed = Envelope(stored | {stage: [1e-12] * 3})
        assert engine.compare(past, now, modes.plain(narrowed, limit=3)).findings[0].cause == cause


def reaches_nan(records):
    records[10]["micro"][0]["loss"]["value"] = float("nan")


def ends_early(records):
    records[10:-1] = []
    records[-1].update(n=10, updates=9)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [(list, ("close",)), (reaches_nan, ("diverged", "loss", 10)), (ends_early, ("diverged", "run-length", 10))],
)
def test_past_the_envelope_a_run_must_still_be_sound_and_whole(edit, expected):
    file = shutil.copytree(FIXTURES / "portable-2/other-cpu", Path("now")) / "rank-0.jsonl"
    edit(records := list(map(decode, file.read_bytes().splitlines())))
    file.write_bytes(b"".join(map(encode, records)))
    past, now = Trace.open(FIXTURES / "portable-2/baseline.jsonl"), Trace.open(file.parent)
    assert outcome(on_other_hardware(Rules(), past, now, None, widen=None).result()) == expected


def test_no_stage_that_a_baseline_may_name_is_renamed():
    released = (
        "starting weights, batch, model inputs, forward, loss, later micro-batches, zeroing, backward, "
        "optimizer state, step, buffers, evaluation, saved files, predictions, final state, the rest, metrics"
    )
    assert set(released.split(", ")) <= {stage.name for stage, _ in modes.plain().stages}


def suggested(a, b):
    outcome = engine.compare(a, b)
    suggest_a_tolerance(outcome)
    return conclude(outcome).notes


def test_predictions_that_differ_in_their_last_bits_get_a_verdict(traces):
    a, b = (traces("repos/only_predicts.py", "none", epsilon, inference=True) for epsilon in ("1e-5", "1.001e-5"))
    result = parity.compare_traces(a.path, b.path)
    assert (outcome(result), result.notes[1:]) == (("diverged", "forward", 0), [])
    assert result.findings[0].distance < 1e-4


def test_a_last_bit_difference_names_a_tolerance_that_passes(traces):
    plain, rounded = traces("images_torch.py"), traces("images_torch.py", "rounding")
    rtol = float(re.fullmatch(r"--rtol (\S+) would pass\.", suggested(plain, rounded)[0])[1])
    result = compare(plain, rounded, Tolerance(rtol))
    assert (result.verdict, rtol / 10 < result.about.largest_gap <= rtol) == ("close", True)
    assert "The largest gap is" in " ".join(result.notes)
    assert not suggested(plain, traces("images_torch.py", "label-smoothing"))
