"""What lies behind a harmless difference, who last wrote a value, and fixes that have been tried."""

import json

import forked
import pytest
from conftest import SCRIPTS, cli, command, compare, git, outcome, script

from parity.compare.causes import CAUSES, EXPLANATIONS
from parity.report import html
from parity.report.terminal import render
from parity.verify.rules import ReplayOptions, Rules, StartOptions


def diff(out, both, change, **options):
    sides = (script("hidden.py", *words.split()) for words in (both, f"{both} {change}"))
    return forked.diff(*sides, out, Rules(**options), behind=True)


def sources(finding):
    return "\n".join(line.source for line in finding.lines)


def test_rounding_alone_is_said_first_and_the_verdict_stays(tmp_path):
    result = diff(tmp_path, "", "fused")
    assert (result.verdict, result.to_json()["behind"]["verdict"]) == ("diverged", "equivalent")
    assert "differs only by rounding" in render(result).splitlines()[0]
    assert "differs only by rounding" in html.render(result)
    assert not any("--equivalent" in note for note in result.notes)


@pytest.mark.parametrize(("fault", "cause"), [("decays", "optimizer"), ("tanh", "forward")])
@pytest.mark.thorough(after=1)
def test_a_fault_behind_rounding_leads(tmp_path, fault, cause):
    result = diff(tmp_path, "", f"fused {fault}")
    assert outcome(result) == ("diverged", "forward", 1)
    assert outcome(result.behind) == ("diverged", cause, 1)
    assert render(result).startswith(f"DIVERGED at update 1 of 6: {cause}")
    assert "would pass" not in render(result)
    assert fault != "tanh" or "F.gelu" in sources(result.behind.findings[0])


def test_no_reruns_looks_behind_nothing(tmp_path):
    result = diff(tmp_path, "", "fused", starts=StartOptions(no_reruns=True))
    assert result.to_json()["behind"] is None
    assert any("--equivalent" in note for note in result.notes)


@pytest.mark.thorough
def test_one_line_in_a_narrower_type_is_not_passed_off_as_rounding(tmp_path):
    result = diff(tmp_path, "", "narrow-loss")
    assert render(result).startswith("DIVERGED at update 1 of 6: loss")
    assert "bfloat16" in sources(result.findings[0])


def test_a_step_that_only_the_real_types_skip_is_no_pass(tmp_path):
    result = diff(tmp_path, "", "overflows", replay=ReplayOptions(equivalent=True))
    assert result.verdict == "inconclusive", render(result)
    assert "another number of backward passes" in result.reason


@pytest.mark.parametrize(
    ("both", "change", "cause", "update", "said"),
    [
        ("target", "softer", "forward", 3, "old.data.lerp_("),
        ("target", "stale", "forward", 3, "old.copy_(new)"),
        ("", "narrow-buffer", "initial-weights", 1, "net.gains.bfloat16()"),
        ("zero-term", "doubled", "gradient", 1, "chosen = scores *"),
        ("", "own shrinks", "optimizer", 1, "weight.mul_("),
    ],
)
def test_the_line_that_wrote_what_differs(tmp_path, both, change, cause, update, said):
    result = diff(tmp_path, both, change)
    assert outcome(result) == ("diverged", cause, update), render(result)
    assert said in sources(result.findings[0]), render(result)
    assert not result.findings[0].fix or "class" in result.findings[0].fix


def test_a_setting_is_tried(tmp_path):
    finding = diff(tmp_path, "", "decays").findings[0]
    assert "Tried with the weight_decay of hidden.py (A), hidden.py (B) agrees for 6 updates" in finding.evidence


def test_an_unseeded_stream_is_tried(tmp_path):
    result = diff(tmp_path, "unseeded", "")
    assert outcome(result) == ("inconclusive", "nondeterminism", result.findings[0].update)
    assert result.findings[0].fix.startswith("call random.seed and numpy.random.seed beside")


@pytest.mark.thorough
def test_a_seeded_script_is_told_of_its_hashes_and_not_of_seeds(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    finding = cli("diff", "--json", *[command("hidden.py", "sets")] * 2, expect=3).json["findings"][0]
    assert "PYTHONHASHSEED=0, two more starts agreed" in finding["evidence"]
    assert "manual_seed" not in finding["fix"]


@pytest.mark.parametrize(
    ("both", "change", "note"),
    [
        ("", "own", "The optimizers differ (SGD against Plain), but made the same steps."),
        ("", "later", "The schedules differ (step_size 100 against 50)"),
        ("loose", "looser", "Clipping differs (to norm 1000.0 against to norm 10000.0)"),
    ],
)
def test_a_pass_names_what_has_not_acted(traces, both, change, note):
    result = compare(traces("hidden.py", *both.split()), traces("hidden.py", change))
    assert result.verdict == "identical"
    assert note in " ".join(result.notes)


@pytest.mark.parametrize(
    ("change", "cause", "said"),
    [("used-up", "clipping", "no parameters that have a gradient"), ("overflows", "accumulation", "takes no step")],
)
def test_what_the_trace_shows_by_itself(traces, change, cause, said):
    finding = compare(traces("hidden.py"), traces("hidden.py", change)).findings[0]
    assert (finding.cause, said in finding.evidence) == (cause, True)


def test_no_cause_with_several_patterns_has_a_fix_for_all_of_them():
    for name, spec in (CAUSES | EXPLANATIONS).items():
        unconditional = [key for key, fix in spec.fixes.items() if not fix.patterns and fix.when == "true"]
        assert len(spec.patterns) < 2 or not unconditional, (name, unconditional)


@pytest.mark.slow
def test_bisection_goes_on_past_a_commit_that_only_rounds(tmp_path):
    source, commits = (SCRIPTS / "hidden.py").read_text(), []
    git("init")
    for words in ("", "loose-ends", "fused", "fused other", "fused decays", "fused decays more"):
        (tmp_path / "train.py").write_text(source.replace("set(sys.argv[1:])", f"set({json.dumps(words)}.split())"))
        git("add", "train.py")
        git("commit", "-m", words or "first")
        commits.append(git("rev-parse", "HEAD"))
    result = cli("bisect", "--json", "--good", commits[0], "--bad", "HEAD", "--", "python", "train.py", expect=1).json
    assert (result["first_bad"], result["behind"]["first_bad"]) == (commits[2], commits[4])
    assert result["behind"]["findings"][0]["cause"] == "optimizer"
