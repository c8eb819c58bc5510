"""Faults from public bug reports: the cause, the line, and a fix that fits."""

import json
import re
from pathlib import Path

import forked
import pytest
from conftest import SCRIPTS, compare, outcome, script

import parity
from parity.compare import engine, modes
from parity.report.files import write_reports
from parity.report.terminal import render
from parity.verify.rules import ReplayOptions, Rules


def diff(out, both, change, **options):
    sides = (script("reported.py", *words.split()) for words in (both, f"{both} {change}"))
    return forked.diff(*sides, out, Rules(replay=ReplayOptions(**options)))


def shown(finding):
    """The source of each line that the finding names."""
    source = (SCRIPTS / "reported.py").read_text().splitlines()
    places = [*finding.where, *(line.where for line in finding.lines)]
    return "\n".join(source[int(number) - 1] for number in re.findall(r"reported.py:(\d+)", " ".join(places)))


@pytest.mark.parametrize(
    ("both", "change", "cause", "line", "said"),
    [
        ("", "softmax", "loss", "logits = logits.softmax", "calls `softmax`, and .* does not"),
        ("", "probabilities", "loss", "student =", "`log_softmax` where .* `softmax`"),
        ("", "mean", "loss", "F.kl_div", "reduction 'batchmean' 'mean'"),
        ("", "broadcast", "loss", "F.mse_loss", r"\[8, 1\] and \[8\].*same shapes"),
        ("", "shifts-twice", "loss", "logits, labels =", "only once"),
        ("", "inverted-mask", "forward", "scaled_dot_product", "written by `tril` .* written by `invert`"),
        ("", "mask-late", "forward", "softmax(-1).masked_fill", "`masked_fill` where .* `softmax`"),
        ("", "view", "forward", "x.view(len(x), 2,", "same values in other shapes"),
        ("halves", "other-half", "forward", "gate.sigmoid()", "give `sigmoid` other tensors"),
        ("", "momentum", "forward", "self.norm(", "momentum 0.1 0.9"),
        ("", "always-drops", "evaluation", "F.dropout", "training False True"),
        ("", "detach", "gradient", "pooled.detach()", "let the gradient through"),
        ("", "plain-list", "trainable", "", "nn.ModuleList"),
        ("loads", "initialises", "initial-weights", "xavier_uniform_", "mix.weight was last written by"),
        ("", "scaled-twice", "data-content", "pixels / (255", "mean of 0 .*call `div` with other arguments"),
        ("", "keeps", "accumulation", "optimizer.zero_grad()", "once for each update"),
        ("", "clips-late", "clipping", "clip_grad_norm_", "move the clipping"),
        ("lightning", "clips-in-the-step", "clipping", "clip_grad_norm_(self", "gradient_clip_val"),
        ("", "gives-the-epoch", "learning-rate", "schedule.step(*", "with no argument"),
    ],
)
def test_a_reported_fault(tmp_path, both, change, cause, line, said):
    result = diff(tmp_path, both, change)
    text = " ".join(render(result).split())
    assert outcome(result)[:2] == ("diverged", cause), text
    assert line in shown(result.findings[0]), text
    assert re.search(said, text), text


@pytest.mark.parametrize(
    ("change", "cause", "line"),
    [
        ("reversal", "gradient", "x.view_as(x)"),
        ("draws-first", "initial-weights", "torch.rand(3)"),
        ("logs-a-sample", "rng", "torch.randint(24, (2,))"),
        ("clamps", "optimizer", "clamp_("),
        ("swapped-decay", "weight-average", "mean.lerp_("),
    ],
)
def test_what_draws_writes_or_runs_backward_is_found_too(tmp_path, change, cause, line):
    result = diff(tmp_path, "", change)
    assert outcome(result)[:2] == ("diverged", cause), render(result)
    assert line in "\n".join(each.source for each in result.findings[0].lines), render(result)


@pytest.mark.parametrize(("both", "change", "used"), [("draws-a-bias", "at-random", True), ("", "draws-first", False)])
def test_only_a_draw_that_training_does_not_use_is_to_be_moved(tmp_path, both, change, used):
    finding = diff(tmp_path, both, change).findings[0]
    assert "draws from torch's global stream" in finding.evidence
    assert ("goes into training" in finding.evidence, "seed after that draw" in str(finding.fix)) == (used, not used)


def test_the_numbers_that_a_schedules_function_reads_are_its_settings(traces):
    finding = compare(traces("reported.py", "linear"), traces("reported.py", "linear", "longer")).findings[0]
    assert (finding.cause, list(finding.values[-1])) == ("learning-rate", ["total", 4, 8])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("other-seed", "seed 0 1 .*the settings that differ"),
        ("schedules-first", "schedule, backward, clip, step.*after optimizer.step"),
        ("clears-late", "backward, zero_grad, clip, step"),
    ],
)
def test_events_and_settings_need_no_rerun(traces, change, said):
    text = " ".join(render(compare(traces("reported.py"), traces("reported.py", change))).split())
    assert re.search(said, text), text


def test_replay_locates_each_cause_and_the_page_shows_the_lines(tmp_path):
    result = diff(tmp_path, "", "other-seed mask-late smoothing", replay=True)
    found = {each.cause: " ".join(line.source for line in each.lines) for each in result.findings}
    assert list(found) == ["forward", "loss"], render(result)
    assert "masked_fill" in found["forward"] and "label_smoothing" in found["loss"]
    write_reports(result, tmp_path)
    assert "scores.softmax(-1).masked_fill(~seen, 0)" in Path(tmp_path, "report.html").read_text()
    assert json.loads(Path(tmp_path, "result.json").read_text())["findings"][0]["lines"][0]["source"]


def test_a_prefix_of_a_run_that_shows_more_tensors_later(traces):
    trace = traces("reported.py")
    assert engine.compare(trace, trace, modes.plain(limit=1)).verdict == "identical"


@pytest.mark.parametrize(
    ("change", "allow", "causes"),
    [
        ("steeper", "learning-rate", ""),
        ("steeper decays", "learning-rate", "optimizer"),
        ("decays", "optimizer:weight_decay", ""),
        ("decays", "optimizer:eps", "optimizer"),
        ("smoothing other-seed", "loss", "data-order"),
        ("mask-late smoothing", "forward", "loss"),
        ("scaled-twice", "data-content", ""),
        ("scaled-twice", "data-order", "data-content"),
        ("loads initialises", "initial-weights rng", ""),
        ("swapped-decay", "weight-average", ""),
    ],
)
def test_an_allowance_hides_nothing_else(tmp_path, change, allow, causes):
    result = diff(tmp_path, "", change, allow=tuple(allow.split()))
    assert (result.passed, [each.cause for each in result.findings]) == (not causes, causes.split()), render(result)
    assert causes or {each.cause for each in result.about.allowed} == {each.split(":")[0] for each in allow.split()}


def test_the_final_digests_under_an_allowance_are_the_real_runs(traces, tmp_path):
    result = diff(tmp_path, "", "decays", allow=("optimizer",))
    real = compare(traces("reported.py"), traces("reported.py", "decays"))
    shown, had = ([side["weights"] for side in each.sides.values()] for each in (result, real))
    assert (result.verdict, shown, len(set(shown))) == ("identical", had, 2)
    assert "final weights, each run by itself" in render(result)


@pytest.mark.parametrize(("subject", "passes"), [("mix", True), ("head", False)])
def test_an_allowance_for_one_module(tmp_path, subject, passes):
    result = diff(tmp_path, "loads", "initialises", allow=(f"initial-weights:{subject}", "rng"))
    assert result.passed == passes, render(result)


@pytest.mark.parametrize("allowed", ["precision", "forward:mix", "speed"])
def test_an_allowance_that_cannot_be_isolated_is_refused_before_any_run(allowed):
    with pytest.raises(parity.UsageError, match=r"cannot be isolated|takes a cause"):
        parity.diff("python -V", "python -V", allow=allowed)
    assert not Path("runs").exists()


def test_lines_that_read_alike_send_the_reader_to_what_they_call(tmp_path):
    result = forked.diff(script("images_torch.py"), script("images_torch.py", "other-activation"), tmp_path, Rules())
    assert "build the same module" in result.findings[0].fix
