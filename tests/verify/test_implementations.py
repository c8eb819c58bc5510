"""Two implementations of one model, as scripts that only predict and in training."""

import re
import shlex
import shutil
from dataclasses import replace

import forked
import pytest
from conftest import ROOT, SCRIPTS, cli, command, outcome, script, slow

from parity.launch.sides import Side
from parity.report import html, terminal
from parity.verify.reference import reference
from parity.verify.rules import ReplayOptions, Rules, StartOptions

RULES = Rules(replay=ReplayOptions(equivalent=True), starts=StartOptions(inference=True))


def diff(name, a, b, folder, **config):
    runner = forked.Runner(folder, RULES)
    runner.config = replace(runner.config, inference=True, **config)
    first, second = (
        Side(label, script(f"models/{name}", *words.split()), None) for label, words in [("A", a), ("B", b)]
    )
    with reference(runner, "a", first) as recorded:
        return recorded.against("b", second).result()


def said(result):
    return " ".join(terminal.render(result).split())


@pytest.mark.parametrize(
    ("a", "b", "says"),
    [
        ("eager", "left pairs", "outputs for 4 examples"),
        ("no-mask", "packed", "outputs of A, for padding"),
        ("alone", "alone cached fp32", "outputs for 4 examples"),
        ("generate", "generate alone no-cache", "outputs for 4 examples"),
        slow("no-mask", "no-mask pairs", "for padding"),
        slow("generate eager", "generate static", "EQUIVALENT"),
        slow("", "alone half", "outputs for 2 examples .* 19 outputs of A"),
    ],
)
def test_examples_are_matched_and_not_batches(a, b, says, tmp_path):
    result = diff("serve.py", a, b, tmp_path)
    assert (result.verdict, result.to_json()["comparator"]) == ("equivalent", "widened"), said(result)
    assert re.search(says, said(result)), said(result)


@pytest.mark.parametrize(
    ("a", "b", "cause", "says"),
    [
        (
            "alone",
            "alone cached forgets",
            "forward",
            r"examples 0, 2 and 3 of the 4 in A, from position 6 on.*serve.py:\d+",
        ),
        ("generate", "generate alone other-base", "forward", r"10000.0 9000.0 .*modeling_llama.py"),
        slow("", "left no-mask", "forward", "examples 0, 1 and 3 of the 4.*scaled_dot_product"),
        slow("", "other-text", "data-content", "other inputs"),
    ],
)
def test_the_wrong_examples_and_positions_are_named(a, b, cause, says, tmp_path):
    result = diff("serve.py", a, b, tmp_path)
    assert (result.verdict, result.findings[0].cause) == ("diverged", cause), said(result)
    assert re.search(says, said(result)), said(result)


@pytest.mark.parametrize(
    ("b", "verdict", "says"),
    [
        ("folded bf16 pairs", "equivalent", "gap of 1e-09"),
        ("numpy", "equivalent", "gap of 1e-09"),
        slow("compiled", "equivalent", "gap of 1e-09"),
        ("numpy wrong-kernel", "diverged", r"cannot see into.*small.py:18"),
        ("pairs flipped", "diverged", "forward"),
        ("pairs stale", "diverged", "examples 1, 3, 5 and 1 more"),
        ("unseeded", "inconclusive", "B has other weights each time"),
        ("no-model", "inconclusive", "B runs no torch model"),
    ],
)
def test_a_small_model(b, verdict, says, tmp_path):
    result = diff("small.py", "", b, tmp_path)
    assert result.verdict == verdict and re.search(says, said(result)), said(result)


@pytest.mark.parametrize(("fault", "status"), [("", 0), slow("wrong-kernel", 1)])
def test_a_script_that_fails_in_float64_is_held_to_the_noise_floor(fault, status):
    sides = command("models/small.py"), command("models/small.py", "no-float64", fault)
    result = cli("diff", "--equivalent", "--inference", "--json", *sides, expect=status).json
    assert result["comparator"] == "noise-floor" and "does not run in float64" in result["notes"][0]


def test_max_steps_counts_calls(tmp_path):
    result = diff("small.py", "", "pairs", tmp_path, max_steps=1)
    assert result.passed and result.coverage.examples == 2 and "every later call" in said(result), said(result)


def test_the_readme_shows_real_output(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    readme = (ROOT / "README.md").read_text()
    words, shown = re.search(r"parity (diff --equivalent --inference .*)\n```\n\n```\n((?s:.*?))```", readme).groups()
    printed = cli(*shlex.split(words), expect=1).stdout
    gaps = re.compile(r"about\s\S+")  # Another CPU draws other weights.
    assert gaps.sub("", " ".join(shown.split())) in gaps.sub("", " ".join(printed.split()))


def test_the_report_plots_the_gap_along_the_model(tmp_path):
    result = diff("serve.py", "", "other-base", tmp_path)
    gaps = [gap for _, gap in result.to_json()["gaps_by_operator"]]
    assert gaps[0] < 1e-12 and gaps[-1] > 1e-4
    assert "Relative gap, by operator" in html.render(result)


@pytest.mark.parametrize(
    ("b", "found", "says"),
    [
        ("wrong-backward", ("gradient", 1), r"B has its own backward.*trained.py:23"),
        ("fused", (), "the outputs of 4 updates"),
        ("fused wrong-backward", ("gradient", 1), r"B has its own backward.*trained.py:23"),
        slow("smoothing", ("loss", 1), "label_smoothing 0.0 0.01"),
        slow("scaled", ("forward", 1), "trained.py:35"),
        slow("fused scaled", ("forward", 1), "trained.py:35"),
        slow("fused smoothing", ("loss", 1), "label_smoothing 0.0 0.01"),
        slow("fused faster", ("optimizer", 1), "In the next they differ"),
    ],
)
def test_in_training(b, found, says, tmp_path):
    sides = script("models/trained.py"), script("models/trained.py", *b.split())
    result = forked.diff(*sides, tmp_path, Rules(replay=RULES.replay), ranks=(None, None))
    assert outcome(result) == ("diverged" if found else "equivalent", *found), said(result)
    assert re.search(says, said(result)), said(result)


def line_with(name, source):
    lines = (SCRIPTS / "models" / name).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if source in line)
    return f"{name}:{number}"


@pytest.mark.parametrize(
    ("b", "source"),
    [
        ("hook", "gate.register_hook"),
        ("frozen-input", "checkpoint(self.first"),
        slow("module-hook", "register_full_backward_hook"),
        slow("weight-hook", "weight.register_hook"),
        slow("detach", "gate.detach()"),
        slow("checkpoint stale", "hidden * self.scale"),
        slow("checkpoint reentrant stale", "checkpoint(self.block"),
        slow("checkpoint reentrant hook", "gate.register_hook"),
    ],
)
def test_a_backward_fault_is_shown_where_it_arises(b, source, tmp_path):
    sides = script("models/backward.py"), script("models/backward.py", *b.split())
    result = forked.diff(*sides, tmp_path, Rules(replay=RULES.replay), ranks=(None, None))
    assert outcome(result) == ("diverged", "gradient", 1), said(result)
    first = next(line for line in result.findings[0].lines if line.side == "B")
    assert first.where.endswith(line_with("backward.py", source)), said(result)
